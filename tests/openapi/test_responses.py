import gzip
import json
import socket

import pytest

from loopwright import ToolContext, ToolError
from support.descriptions import create_connection, write_description, write_operation
from support.http_api import CLOSE_CONNECTION, MockResponse

PAGING_HEADERS = {"Link": '<https://example.com/t?page=2>; rel="next", </about>; rel="help"', "X-Total-Count": "9"}


async def capture_tool_error(api_url, method="post"):
    """Make one attempt and return its ToolError, whose flags control retries and the ledger."""
    write_operation(method)
    with pytest.raises(ToolError) as raised:
        await create_connection(base_url=api_url).get_tool("op").call({}, ToolContext("run"))
    return raised.value


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (MockResponse({"id": 2**70}), {"id": 2**70}),
        (MockResponse({"id": 1}, 201), {"id": 1}),
        (MockResponse(gzip.compress(b"[1]"), headers={"Content-Encoding": "gzip"}), [1]),
        (MockResponse({"job": 1}, 202), {"status": 202, "body": {"job": 1}}),
        (MockResponse(status=204), {"status": 204}),
        (MockResponse(status=201, headers={"Location": "/things/1"}), {"status": 201, "location": "/things/1"}),
        (
            MockResponse(b"\x89PNG", headers={"Content-Type": "image/png"}),
            {"status": 200, "content_type": "image/png", "bytes": 4},
        ),
        (
            MockResponse([1], headers=PAGING_HEADERS),
            {
                "status": 200,
                "links": {"next": "https://example.com/t?page=2"},
                "paging": {"X-Total-Count": "9"},
                "body": [1],
            },
        ),
        (MockResponse([1], headers={"X-Next-Page": "2"}), {"status": 200, "paging": {"X-Next-Page": "2"}, "body": [1]}),
    ],
)
def test_result_is_bare_body_unless_status_or_headers_add_information(api, call_operation, answer, expected):
    write_operation()
    api.answers["/things"] = answer
    assert json.loads(call_operation()) == expected


def test_text_is_decoded_by_charset_and_invalid_json_stays_text(api, call_operation):
    write_operation()
    api.answers["/things"] = MockResponse(
        "café".encode("latin-1"), headers={"Content-Type": "text/plain; charset=latin-1"}
    )
    assert call_operation() == "café"
    api.answers["/things"] = MockResponse(b'{"cut": ')
    assert call_operation().startswith('{"cut":')


def test_error_has_status_and_is_truncated(api, call_operation):
    write_operation()
    page = b"<html><head><style>p {}</style></head><body><h1>No such thing</h1>" + b"<p>sorry</p>" * 9000
    api.answers["/things"] = MockResponse(page, 404, {"Content-Type": "text/html"})
    observation = call_operation()
    assert "HTTP 404 Not Found: No such thing sorry" in observation
    assert len(observation) < 2300


@pytest.mark.parametrize(
    ("answer", "passing", "may_have_run", "retry_after"),
    [
        (MockResponse(status=400), False, False, None),
        (MockResponse({"ok": False, "error": "channel_not_found"}), False, False, None),
        (MockResponse(status=408), True, False, None),
        (MockResponse(status=429, headers={"Retry-After": "7"}), True, False, 7),
        (MockResponse(status=502), True, True, None),
        (CLOSE_CONNECTION, True, True, None),
        (MockResponse(status=307, headers={"Location": "/again"}), False, False, None),
        (MockResponse(status=302, headers={"Location": "/again"}), False, True, None),
    ],
)
async def test_failed_write_is_sent_once_and_sets_may_have_run(api, answer, passing, may_have_run, retry_after):
    api.answers["/things"] = answer
    error = await capture_tool_error(api.url)
    assert (error.passing, error.may_have_run, error.retry_after) == (passing, may_have_run, retry_after)
    assert len(api.requests) == 1


async def test_write_that_cannot_connect_has_not_run():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = await capture_tool_error(f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (error.passing, error.may_have_run) == (True, False)


@pytest.mark.parametrize("method", ["put", "delete"])
async def test_write_is_not_resent_when_reused_connection_drops(api, method):
    write_description({"/warm": {"get": {"operationId": "warm"}}})
    await create_connection(base_url=api.url).get_tool("warm").call({}, ToolContext("run"))
    api.answers["/things"] = CLOSE_CONNECTION
    assert (await capture_tool_error(api.url, method)).may_have_run
    assert [request.target for request in api.requests] == ["/warm", "/things"]


def test_see_other_after_write_is_success(api, call_operation):
    write_operation("post")
    api.answers["/things"] = MockResponse(status=303, headers={"Location": "/things/1"})
    assert json.loads(call_operation()) == {"status": 303, "location": "/things/1"}


def test_read_follows_redirects_up_to_limit(api, call_operation):
    write_operation()
    api.answers["/things"] = MockResponse(status=301, headers={"Location": "/moved"})
    assert json.loads(call_operation()) == {"done": True}
    api.answers["/moved"] = MockResponse(status=302, headers={"Location": "/things"})
    assert "redirected more than" in call_operation()


def test_response_over_20_mb_decompressed_is_refused(api, call_operation):
    write_operation()
    api.answers["/things"] = MockResponse(gzip.compress(b" " * 21 * 2**20, 1), headers={"Content-Encoding": "gzip"})
    assert "limit of 20 MB" in call_operation()


@pytest.mark.parametrize(
    "echo", ["SEKRET%2fab%2bcd%3d123456", "SEKRET/ab%2Bcd%3d123456", "SEKRET%252Fab%252bcd%253D123456"]
)
def test_key_is_redacted_in_any_percent_encoding(api, call_operation, echo):
    write_operation()
    api.answers["/things"] = MockResponse({"url": f"/a%2fb?k={echo}&page=2"})
    observation = call_operation(auth={"type": "bearer", "token": "SEKRET/ab+cd=123456"})
    assert json.loads(observation) == {"url": "/a%2fb?k=[redacted]&page=2"}


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "br"])
async def test_undecodable_body_is_not_transient(api, encoding):
    api.answers["/things"] = MockResponse(b"not packed at all", headers={"Content-Encoding": encoding})
    error = await capture_tool_error(api.url)
    assert "Content-Encoding" in str(error)
    assert (error.passing, error.may_have_run) == (False, True)


@pytest.mark.parametrize(
    ("data", "shows_location"),
    [
        ({"ok": 5}, True),
        ({"id": 55, "parent": "/things/55"}, True),
        ({"id": 5}, False),
        ({"data": {"thingId": "5"}}, False),
        ({"links": {"self": "https://example.com/things/5"}}, False),
    ],
)
def test_created_location_is_shown_unless_body_contains_it(api, call_operation, data, shows_location):
    write_operation("post")
    api.answers["/things"] = MockResponse(data, 201, {"Location": "/things/5"})
    assert json.loads(call_operation()) == (
        {"status": 201, "location": "/things/5", "body": data} if shows_location else data
    )


def test_accepted_job_includes_polling_headers(api, call_operation):
    write_operation("post")
    polling = {"Operation-Location": "/jobs/1", "Retry-After": "5"}
    api.answers["/things"] = MockResponse(status=202, headers=polling | {"Set-Cookie": "sid=1"})
    assert json.loads(call_operation()) == {"status": 202, "headers": polling}


def test_head_returns_headers_without_cookies_or_tokens(api, call_operation):
    write_operation("head")
    metadata = {"Content-Type": "image/png", "Content-Length": "3", "Last-Modified": "today", "X-Amz-Meta-Owner": "ann"}
    private = {"Set-Cookie": "sid=1", "set-cookie2": "sid=2", "X-CSRF-Token": "t"}
    api.answers["/things"] = MockResponse(b"png", headers=metadata | private)
    assert json.loads(call_operation()) == {"status": 200, "headers": metadata}


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Range": "items 0-1/9"},
        {"X-Total-Count": "9"},
        {"X-WP-TotalPages": "5"},
        {"X-HasMore": "true"},
        {"X-Pagination": '{"page":1,"totalPages":5}'},
        {"X-Pagination-Page-Count": "5", "X-Pagination-Current-Page": "1"},
    ],
)
def test_paging_headers_are_shown_when_more_items_exist(api, call_operation, headers):
    write_operation()
    api.answers["/things"] = MockResponse([7, 8], headers=headers | {"Set-Cookie": "cursor=1"})
    assert json.loads(call_operation()) == {"status": 200, "paging": headers, "body": [7, 8]}


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        ([7, 8], {"Content-Range": "items 0-1/2"}),
        ([7, 8], {"Content-Range": "0-1/*"}),
        ([], {"X-Total-Count": "0", "X-HasMore": "false", "X-Next-Page": ""}),
        ([7, 8], {"X-WP-Total": "2", "X-WP-TotalPages": "1"}),
        ([7, 8], {"X-Pagination-Page-Count": "1", "X-Pagination-Per-Page": "20"}),
        ([7, 8], {"X-Total-Time": "31", "X-RateLimit-Total": "100"}),
        ({"items": [7, 8]}, {"X-Total-Count": "2"}),
        ({"items": [7, 8], "total": 9}, {"X-Total-Count": "9"}),
    ],
)
def test_uninformative_paging_headers_are_omitted(api, call_operation, data, headers):
    write_operation()
    api.answers["/things"] = MockResponse(data, headers=headers)
    assert json.loads(call_operation()) == data


@pytest.mark.parametrize(("relation", "names"), [('rel="next last"', ["next", "last"]), ('REL="Next"', ["next"])])
def test_link_supports_multiple_case_insensitive_relations(api, call_operation, relation, names):
    write_operation()
    api.answers["/things"] = MockResponse([1], headers={"Link": f"</things?page=2>; {relation}"})
    assert json.loads(call_operation()) == {
        "status": 200,
        "links": dict.fromkeys(names, f"{api.url}/things?page=2"),
        "body": [1],
    }


def test_byte_range_is_shown_only_for_partial_content(api, call_operation):
    write_operation()
    range_headers = {"Content-Range": "bytes 0-1/9"}
    api.answers["/things"] = MockResponse(b"ab", 206, range_headers)
    assert json.loads(call_operation()) == {"status": 206, "paging": range_headers, "body": "ab"}
    api.answers["/things"] = MockResponse(b"ab", 200, {"Content-Range": "bytes 0-1/2"})
    assert call_operation() == "ab"
