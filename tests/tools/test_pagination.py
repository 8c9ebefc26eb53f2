import time
from urllib.parse import parse_qsl, urlsplit

import pytest

from loopwright import ConfigError, tool
from loopwright.testing import call
from loopwright.tools.openapi import pagination
from support.http_api import MockAPI, MockResponse
from support.scripted import create_scripted_agent, dump_model_requests, get_last_message

ORDERS = [{"id": number, "amount": 0.1} for number in range(7)]
CURSOR = {"cursor_parameter": "after", "cursor_path": "meta.next"}


@pytest.fixture
def api():
    with MockAPI() as server:
        yield server


def get_query(request):
    return dict(parse_qsl(urlsplit(request.target).query))


def get_page(index):
    return ORDERS[index * 3 : index * 3 + 3]


def answer_with_link(request):
    index = int(get_query(request).get("page", 0))
    link = f'</orders?page={index + 1}&key={get_query(request).get("key")}>; rel="next"'
    return MockResponse(get_page(index), headers={"Link": link} if index < 2 else {})


def answer_with_cursor(request):
    index = int(get_query(request).get("after", "+/0")[2:])
    return MockResponse({"data": get_page(index), "meta": {"next": f"+/{index + 1}" if index < 2 else None}})


def create_agent(api, paginate, *replies, operation=None, **settings):
    parameters = {"page": "integer", "after": "string", "status": "string"}
    http = {
        "base_url": api.url,
        "auth": {"type": "api_key", "name": "key", "in": "query", "key": "secret-0123456789"},
        "operations": {"orders": {"method": "GET", "path": "/orders", "parameters": parameters} | (operation or {})},
    }
    entry = {"use": "shop.orders", "name": "orders", "paginate": paginate} | settings
    return create_scripted_agent(
        *replies or [call("orders")], "Done.", connections={"shop": {"http": http}}, tools=[entry]
    )


def fetch_orders(api, answer, paginate, *replies, **settings):
    api.answers["/orders"] = answer
    return create_agent(api, paginate, *replies, **settings).run().tool_results("orders")[0]


def test_links_are_followed_with_the_credential_once(api):
    assert fetch_orders(api, answer_with_link, True).result == ORDERS
    assert [request.target.count("key=secret-0123456789") for request in api.requests] == [1, 1, 1]


def test_false_fetches_one_page(api):
    assert fetch_orders(api, answer_with_link, False).result["body"] == get_page(0)


def test_cursor_is_sent_with_the_other_arguments(api):
    assert fetch_orders(api, answer_with_cursor, CURSOR, call("orders", status="paid")).result == ORDERS
    assert [get_query(request)["status"] for request in api.requests] == ["paid"] * 3


def test_cursor_may_be_nested_in_the_body_of_a_read(api):
    def answer(request):
        start = request.json().get("variables", {}).get("after", -1) + 1
        return MockResponse({"result": {"nodes": ORDERS[start : start + 3]}, "has_more": start < 6})

    paginate = {
        "cursor_parameter": "variables.after",
        "cursor_path": "has_more && result.nodes[-1].id",
        "items_path": "result.nodes",
    }
    operation = {"method": "POST", "body": {"variables": {"type": "object"}}}
    assert fetch_orders(api, answer, paginate, operation=operation, side_effect="read").result == ORDERS


@pytest.mark.parametrize(
    "end", [MockResponse({"items": []}), MockResponse({}), MockResponse(status=204), MockResponse(status=404)]
)
@pytest.mark.parametrize(
    ("first_page", "paginate", "schema"), [(1, {}, {}), (0, {"first_page": 0}, {}), (0, {}, {"default": 0})]
)
def test_page_numbers_continue_to_the_end(api, first_page, paginate, schema, end):
    def answer(request):
        items = get_page(int(get_query(request)["page"]) - first_page)
        return MockResponse({"items": items}) if items else end

    operation = {"parameters": {"page": {"type": "integer"} | schema}}
    assert fetch_orders(api, answer, {"page_parameter": "page"} | paginate, operation=operation).result == ORDERS


def test_empty_page_with_a_cursor_does_not_end_the_list(api):
    pages = iter([{"data": [1], "meta": {"next": "a"}}, {"meta": {"next": "b"}}, {"data": [2]}])
    assert fetch_orders(api, lambda request: MockResponse(next(pages)), CURSOR | {"items_path": "data"}).result == [
        1,
        2,
    ]


def test_list_cut_short_says_so_to_the_model_and_the_caller(api):
    api.answers["/orders"] = answer_with_link
    agent = create_agent(api, {"max_pages": 2})
    result = agent.run().tool_results("orders")[0].result
    assert (
        result["items"] == ORDERS[:6]
        and "max_pages=2" in result["incomplete"]
        and "max_pages=2" in get_last_message(agent)
    )
    assert fetch_orders(api, answer_with_link, {"max_pages": 3}).result == ORDERS


def test_list_is_cut_at_the_size_limit(api, monkeypatch):
    monkeypatch.setattr(pagination, "MAX_LIST_BYTES", 100)
    result = fetch_orders(api, answer_with_link, True).result
    assert result["items"] == ORDERS[:3] and "limit" in result["incomplete"]


@pytest.mark.parametrize("paginate", [True, CURSOR, {"page_parameter": "page"}])
def test_repeated_page_ends_the_paging(api, paginate):
    answer = MockResponse({"data": [1, 2], "meta": {"next": "a"}}, headers={"Link": '</orders?page=2>; rel="next"'})
    result = fetch_orders(api, answer, paginate).result
    assert (result["items"], len(api.requests)) == ([1, 2], 2) and "repeats" in result["incomplete"]


def test_link_to_another_origin_is_not_followed(api):
    with MockAPI() as other:
        result = fetch_orders(
            api, MockResponse([1], headers={"Link": f'<{other.url}/orders>; rel="next"'}), True
        ).result
    assert (result["items"], other.requests) == ([1], []) and "another origin" in result["incomplete"]


def test_link_from_another_origin_is_not_followed(api):
    with MockAPI() as other:
        other.answers["/export"] = MockResponse([1], headers={"Link": f'<{api.url}/admin>; rel="next"'})
        result = fetch_orders(api, MockResponse(status=302, headers={"Location": f"{other.url}/export"}), True).result
    assert (result["items"], len(api.requests)) == ([1], 1)


@pytest.mark.parametrize("paginate", [True, CURSOR | {"cursor_path": "meta.nxt"}])
def test_settings_that_miss_the_next_page_are_reported(api, paginate):
    assert '"next"' in fetch_orders(api, answer_with_cursor, paginate).result["incomplete"]


@pytest.mark.parametrize(
    ("body", "paginate"),
    [({"a": [1], "b": [2]}, True), ({"id": 1}, True), ({"a": {"b": [1]}}, {"items_path": "a.c"}), (b"\0", True)],
)
def test_response_without_the_list_is_an_error(api, body, paginate):
    assert "paginate.items_path" in fetch_orders(api, MockResponse(body), paginate).error


def test_timeout_and_retries_apply_to_each_page(api):
    def answer(request):
        time.sleep(0.4)
        return MockResponse(status=503) if len(api.requests) == 2 else answer_with_link(request)

    assert fetch_orders(api, answer, True, timeout=1).result == ORDERS
    assert [get_query(request).get("page") for request in api.requests] == [None, "1", "1", "2"]


def test_failed_page_fails_the_call(api):
    result = fetch_orders(
        api, lambda request: MockResponse(status=400) if api.requests[1:] else answer_with_link(request), True
    )
    assert result.status == "failed" and "Page 2 failed" in result.error and "HTTP 400" in result.error


def test_model_totals_every_page_without_reading_one(api):
    api.answers["/orders"] = answer_with_link
    read = call("read_artifact", token="{{artifact:orders:1}}", query="sum([*].amount)")
    agent = create_agent(api, True, call("orders"), read, use_artifact_storage=True)
    assert agent.run().tool_results("read_artifact")[0].result == "0.7" and '"id"' not in dump_model_requests(agent)


@pytest.mark.parametrize(
    ("paginate", "settings", "expected"),
    [
        (True, {"operation": {"method": "POST"}}, "side_effect: read"),
        ({"page_parameter": "pag"}, {}, 'Did you mean "page"'),
        ({"page_parameter": "page"}, {"restrictions": {"page": {"force": 1}}}, "cannot have a restriction"),
        ({"cursor_parameter": "after"}, {}, "together"),
        (CURSOR | {"page_parameter": "page"}, {}, "either"),
        ({"first_page": 0}, {}, "needs `page_parameter`"),
        ({"items_path": "data["}, {}, "items_path"),
        ({"max_pages": 0}, {}, "max_pages"),
    ],
)
def test_invalid_settings_are_refused(api, paginate, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        create_agent(api, paginate, **settings)


def test_python_tool_is_refused():
    with pytest.raises(ConfigError, match="operations of an HTTP API"):
        create_scripted_agent("Done.", tools=[tool(lambda: [], name="orders", side_effect="read", paginate=True)])
