"""Failures in 2xx responses, rate limits, charsets and decimal digits."""

import json
import re
import time

import pytest

from loopwright import Agent, ToolContext, ToolError
from loopwright.testing import ScriptedModel, call
from support.descriptions import TEXT, body, create_connection, parameter, properties, write_operation
from support.http_api import MockResponse
from support.replies import raw_call

ERRORS = [{"message": "No."}]
MUTATION, QUERY = "mutation { pay { id } }", "query { order { id } }"


async def classify_response(api, method, answer, query=None):
    write_operation(method, requestBody=body(properties(query=TEXT)))
    api.answers["/things"] = answer if isinstance(answer, MockResponse) else MockResponse(answer)
    tool = create_connection(base_url=api.url).get_tool("op")
    try:
        await tool.call({"query": query} if query else {}, ToolContext("run"))
    except ToolError as error:
        return "unknown" if error.may_have_run else "failed"
    return "ok"


@pytest.mark.parametrize(
    ("data", "as_read", "as_write"),
    [
        ({"success": False}, "failed", "failed"),
        ({"ok": False}, "failed", "failed"),
        ({"Success": "False"}, "failed", "failed"),
        ({"result": "error", "message": "No."}, "failed", "failed"),
        ({"stat": "fail", "code": 1, "message": "No."}, "failed", "failed"),
        ({"error": "Bad Request", "status": 400, "path": "/things"}, "ok", "failed"),
        ({"error": "No.", "documentation_url": "/docs"}, "failed", "failed"),
        ({"error_code": 5, "error_msg": "No."}, "ok", "failed"),
        ({"error_code": "0", "error_msg": "OK"}, "ok", "ok"),
        ({"code": 500, "msg": "No.", "data": None}, "ok", "failed"),
        ({"code": 200, "msg": "OK", "data": None}, "ok", "ok"),
        ({"code": 404, "msg": "Shelf.", "id": 7}, "ok", "ok"),
        ({"IsSuccess": "false", "Message": "No.", "RequestId": "r"}, "failed", "failed"),
        ({"success": False, "errors": ERRORS, "messages": [], "result": None}, "failed", "failed"),
        ({"ok": False, "error": "missing_scope", "needed": "chat:write"}, "failed", "failed"),
        ({"status": "error", "message": "No."}, "failed", "failed"),
        ({"error": {"code": 7}}, "failed", "failed"),
        ({"errcode": 40013, "errmsg": "invalid appid"}, "failed", "failed"),
        ({"errcode": 0, "errmsg": "ok"}, "ok", "ok"),
        ({"jsonrpc": "2.0", "id": 1, "error": {"code": -32602}}, "failed", "failed"),
        ({"data": None, "errors": ERRORS}, "failed", "failed"),
        ({"errors": ERRORS}, "ok", "failed"),
        ({"status": "fail", "data": {"title": "is required"}}, "ok", "failed"),
        ({"success": False, "error": "Insufficient funds.", "balance": 5}, "ok", "failed"),
        ({"status": "failed", "error": "Out of memory."}, "ok", "failed"),
        ({"id": 7, "success": False, "error": "Tests failed."}, "ok", "unknown"),
        ({"id": 0, "success": False}, "ok", "unknown"),
        ({"id": 7, "ok": False, "error": "Tests failed."}, "ok", "unknown"),
        ({"success": False, "errors": ERRORS, "created": 3}, "ok", "unknown"),
        ({"data": [{"id": 1}], "errors": ERRORS}, "ok", "unknown"),
        ({"id": 7, "status": "failed", "message": "Tests failed."}, "ok", "ok"),
        ({"status": "finished", "success": False}, "ok", "failed"),
        ({"data": {"success": False}}, "ok", "ok"),
        ({"id": 7, "error": "Last month's."}, "ok", "ok"),
        ({"success": True, "errors": ERRORS}, "ok", "ok"),
        ({"data": None, "errors": []}, "ok", "ok"),
        ({"error": None}, "ok", "ok"),
        ([{"success": False}], "ok", "ok"),
    ],
)
async def test_error_envelope_is_distinguished_from_data(api, data, as_read, as_write):
    assert await classify_response(api, "get", data) == as_read
    assert await classify_response(api, "post", data) == as_write


@pytest.mark.parametrize(
    ("query", "data", "expected"),
    [
        (QUERY, {"errors": ERRORS}, "failed"),
        (QUERY, {"data": {"order": None}, "errors": ERRORS}, "failed"),
        (QUERY, {"data": {"order": {"id": 1}, "user": None}, "errors": ERRORS}, "ok"),
        (QUERY, {"data": {"build": {"success": False}}}, "ok"),
        (MUTATION, {"data": None, "errors": [{"path": ["pay"]}]}, "failed"),
        (MUTATION, {"data": {"pay": None}, "errors": ERRORS}, "failed"),
        (MUTATION, {"data": {"pay": {"payment": None, "userErrors": ERRORS}}}, "failed"),
        (MUTATION, {"data": {"pay": {"payment": {"id": 1}, "userErrors": []}}}, "ok"),
        (MUTATION, {"data": {"pay": {"id": 1, "payer": None}}, "errors": [{"path": ["pay", "payer"]}]}, "ok"),
        (MUTATION, {"data": {"pay": {"id": 1}, "ship": None}, "errors": ERRORS}, "unknown"),
        (MUTATION, {"data": None, "errors": [{"path": ["pay", "id"]}]}, "unknown"),
        ("mutation { pay { id } ship { id } }", {"data": None, "errors": [{"path": ["ship"]}]}, "unknown"),
        ('mutation M($a: ID) { p: pay(a: $a, b: ")") { id } }', {"data": None, "errors": [{"path": ["p"]}]}, "failed"),
    ],
)
async def test_graphql_result_is_classified_by_what_has_run(api, query, data, expected):
    assert await classify_response(api, "post", data, query) == expected


def run_twice(api, through_graph):
    write_operation("post")
    model = ScriptedModel([call("api_op"), call("api_op"), "done"])
    connections = {"api": {"openapi": "api.json", "base_url": api.url}}
    with Agent(instructions="Go.", model=model, connections=connections, tools=["api.op"], storage=None) as agent:
        agent.graph.invoke({"input": "go"}) if through_graph else agent.run("go")
    return [request[-1].content for request in model.requests[1:]]


@pytest.mark.parametrize("through_graph", [False, True])
@pytest.mark.parametrize("failure", [{"success": False}, {"data": None, "errors": ERRORS}])
def test_refused_write_can_be_sent_again(api, failure, through_graph):
    api.answers["/things"] = lambda _: MockResponse(failure if len(api.requests) == 1 else {"id": 1})
    first, second = run_twice(api, through_graph)
    assert "The API refused the call" in first
    assert json.loads(second) == {"id": 1}


@pytest.mark.parametrize("through_graph", [False, True])
def test_partial_write_is_not_sent_again(api, through_graph):
    api.answers["/things"] = MockResponse({"data": {"pay": {"id": "p-1"}, "ship": None}, "errors": ERRORS})
    first, *_ = run_twice(api, through_graph)
    assert "Do not send it again" in first and "p-1" in first
    assert len(api.requests) == 1


def test_write_that_records_a_failure_succeeds(api, call_operation):
    write_operation("post", requestBody=body(properties(success={"type": "boolean"})))
    api.answers["/things"] = MockResponse({"id": 7, "success": False})
    assert json.loads(call_operation({"success": False})) == {"id": 7, "success": False}


def test_post_declared_as_read_returns_its_data(api, call_operation):
    write_operation("post")
    api.answers["/things"] = MockResponse({"id": 7, "success": False})
    assert json.loads(call_operation(entry={"side_effect": "read"})) == {"id": 7, "success": False}


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize("header", ["Retry-After", "X-RateLimit-Reset"])
def test_read_waits_for_short_rate_limit(api, call_operation, status, header):
    write_operation()
    reset = time.time() + 0.7

    def answer_request(_):
        value = reset if header == "X-RateLimit-Reset" else 0.7
        return (
            MockResponse({"id": 1}) if time.time() >= reset else MockResponse({}, status, {header: value, **exhausted})
        )

    exhausted = {"X-RateLimit-Remaining": 0} if header == "X-RateLimit-Reset" else {}
    api.answers["/things"] = answer_request
    assert json.loads(call_operation(entry={"retries": 1})) == {"id": 1}


@pytest.mark.parametrize(
    ("status", "data", "remaining", "expected"),
    [
        (403, {"message": "API rate limit exceeded"}, 0, r"retry in 1[78]\d\d seconds"),
        (200, {"data": None, "errors": [{"message": "API rate limit exceeded"}]}, 0, r"retry in 1[78]\d\d seconds"),
        (403, {"message": "You have exceeded a secondary rate limit."}, 9, "retry in 60 seconds"),
        (403, {"message": "Must have admin rights"}, 9, "HTTP 403 Forbidden: "),
    ],
)
def test_long_wait_is_reported_and_plain_403_is_not_retried(api, call_operation, status, data, remaining, expected):
    write_operation()
    headers = {"X-RateLimit-Remaining": remaining, "X-RateLimit-Reset": int(time.time()) + 1800}
    api.answers["/things"] = MockResponse(data, status, headers)
    assert re.search(expected, call_operation(entry={"retries": 2}))
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    ("content_type", "text", "encoding"),
    [
        ("application/xml", '<?xml version="1.0" encoding="windows-1251"?><a>Привет</a>', "cp1251"),
        ("text/html", '<meta charset="shift_jis"><p>日本語</p>', "shift_jis"),
        ("text/html; charset=utf-8", '<meta charset="koi8-r"><p>Привет</p>', "utf-8"),
        ("text/csv", "name\ncafé", "utf-16"),
        ("application/octet-stream", "name\ncafé", "utf-16"),
        ("text/plain; charset=nonsense", "café", "utf-8"),
        ("application/json", '["<meta charset=koi8-r>é"]', "utf-8"),
        ("application/json", '["é"]', "utf-16"),
    ],
)
def test_text_is_decoded_by_header_bom_or_declaration(api, call_operation, content_type, text, encoding):
    write_operation()
    api.answers["/things"] = MockResponse(text.encode(encoding), headers={"Content-Type": content_type})
    assert call_operation() == text


@pytest.mark.parametrize("digits", ["9876543210.987654321", "0.1234567890123456789012345678901234"])
@pytest.mark.parametrize("media_type", ["application/json", "application/x-www-form-urlencoded", "multipart/form-data"])
def test_decimal_keeps_every_digit_in_both_directions(api, provider, digits, media_type):
    number = {"type": "number"}
    request_body = body(properties(amount=number), media_type)
    write_operation("post", parameters=[parameter("rate", schema=number)], requestBody=request_body)
    api.answers["/things"] = MockResponse(f'{{"total":{digits}}}'.encode())
    provider.script(raw_call("api_op", f'{{"amount": {digits}, "rate": {digits}}}'), "done")
    connections = {"api": {"openapi": "api.json", "base_url": api.url}}
    with Agent(instructions="Go.", connections=connections, tools=["api.op"], **provider.settings) as agent:
        agent.run("go")
    assert provider.requests[-1]["messages"][-1]["content"] == f'{{"total":{digits}}}'
    assert api.requests[0].target == f"/things?rate={digits}"
    assert re.search(rf"[:=\n]{digits}(\}}|\r|$)", api.requests[0].body.decode())
