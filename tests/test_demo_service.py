import json
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import yaml

from loopwright.demo.agent import build_variables, open_demo
from loopwright.demo.service import BackOffice
from support.provider import call


@pytest.fixture
def service():
    with BackOffice() as back_office:
        yield back_office


def send_request(url, token, method="GET", body=None):
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"Authorization": f"Bearer {token}"}, method=method)
    try:
        response = build_opener(ProxyHandler({})).open(request)
    except HTTPError as error:
        response = error
    with response:
        return response.status, yaml.safe_load(response.read())


def call_service(service, path, method="GET", body=None):
    return send_request(service.url + path, service.token, method, body)


def test_every_described_operation_works_and_requires_the_token(service):
    _, description = send_request(f"{service.url}/openapi.yaml", "none")
    operations = [(method.upper(), path) for path, methods in description["paths"].items() for method in methods]
    assert len(operations) == 8
    for method, template in operations:
        for records in (service.messages, service.flags, service.closed_accounts):
            records.clear()
        path = template.format(player_id="player_42", method_id="pm_304")
        body = {"text": "Hello", "reason": "Fraud"} if method == "POST" else None
        assert send_request(service.url + path, "wrong", method, body)[0] == 401
        assert service.messages == service.flags == service.closed_accounts == []
        assert call_service(service, path, method, body)[0] in (200, 201)


def test_writes_persist(service):
    call_service(service, "/channel/messages", "POST", {"text": "Hello"})
    call_service(service, "/players/player_13/flags", "POST", {"reason": "Forged ID"})
    call_service(service, "/players/player_13", "DELETE")
    assert call_service(service, "/channel/messages")[1]["messages"] == service.messages == [{"id": 1, "text": "Hello"}]
    assert call_service(service, "/flags")[1]["flags"] == [{"id": 1, "player_id": "player_13", "reason": "Forged ID"}]
    assert call_service(service, "/players/player_13/kyc")[0] == 404


def test_deposit_references_its_payment_method(service):
    deposit = call_service(service, "/players/player_13/deposits")[1]["deposits"][0]
    assert call_service(service, f"/payment-methods/{deposit['method_id']}")[1]["reported_stolen"] is True


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "/players/player_999/kyc", None, 404),
        ("GET", "/payment-methods/pm_999", None, 404),
        ("GET", "/players/player_55/deposits", None, 503),
        ("POST", "/channel/messages", {"text": " "}, 400),
        ("POST", "/channel/messages", ["text"], 400),
        ("POST", "/players/player_7/flags", None, 400),
    ],
)
def test_error_response_has_reason_and_changes_nothing(service, method, path, body, status):
    actual_status, response_body = call_service(service, path, method, body)
    assert (actual_status, list(response_body)) == (status, ["error"])
    assert service.messages == service.flags == []


def test_service_runs_as_a_module():
    command = [sys.executable, "-m", "loopwright.demo.service", "--port", "0", "--token", "chosen"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/openapi.yaml")
            assert send_request(f"{url}/players/player_42/kyc", "chosen")[1]["status"] == "expired"
        finally:
            process.kill()


def test_demo_agent_posts_read_results_and_saves_memory(provider, project):
    read_calls = [call("backoffice_getKyc", player_id="player_7"), call("backoffice_listDeposits")]

    def post_results(request):
        return call("backoffice_postMessage", text=" ".join(m["content"] for m in request["messages"][-2:]))

    for expected_turns in (0, 1):
        provider.script(read_calls, post_results, "Posted.")
        with open_demo(**provider.settings) as demo:
            result = demo.agent.run(variables=build_variables("player_42"))
        (message,) = demo.service.messages
        assert "expired" in message["text"] and "4800" in message["text"]
        assert result.to_dict()["memory"] == {"key": "player_42", "turns": expected_turns}
    assert (project / ".loopwright/state.db").exists()
