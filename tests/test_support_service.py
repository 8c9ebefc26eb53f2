"""Drives examples/support_service over HTTP. The service and the shop are real processes; the provider is scripted."""

import json
import shutil
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import httpx
import pytest

from support.media import create_png
from support.provider import KEY, call, error, text, usage
from support.serving import ServerProcess, wait_until

EXAMPLE = Path(__file__).parents[1] / "examples/support_service"
UVICORN = [sys.executable, "-m", "uvicorn"]


class Tenant:
    def __init__(self, name, service, shop):
        self.name = name
        self.client = httpx.Client(base_url=service.url, headers={"Authorization": f"Bearer key-{name}"}, timeout=60)
        self._shop_url = shop.url

    def start_request(self, request_id, message, **options):
        return self.client.post(f"/requests/{request_id}", data={"message": message}, **options)

    def resume_request(self, request_id, *decisions):
        return self.client.post(f"/requests/{request_id}/resume", json=list(decisions) or None)

    def list_refunded_orders(self):
        response = httpx.get(f"{self._shop_url}/orders", headers={"Authorization": f"Bearer shop-token-{self.name}"})
        return [order["id"] for order in response.json() if order["is_refunded"]]


@pytest.fixture
def start_service(project, provider):
    """Return a context manager that starts the service and gives its two tenants. The shop and the database persist."""
    shutil.copytree(EXAMPLE, project, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    provider.flavour = "openai"

    @contextmanager
    def start_service():
        environment = {"SHOP_URL": shop.url, "SUPPORT_MODEL_URL": provider.url, "OPENAI_API_KEY": KEY}
        with ServerProcess([*UVICORN, "service:app"], project, **environment) as service:
            acme, globex = Tenant("acme", service, shop), Tenant("globex", service, shop)
            with acme.client, globex.client:
                yield acme, globex
        assert "Traceback" not in service.output

    with ServerProcess([*UVICORN, "shop:app"], project) as shop:
        yield start_service


def parse_events(response):
    assert response.status_code == 200, response.text
    assert "shop-token" not in response.text
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n") if line.startswith("data: ")]


def get_result(response):
    [result] = [event["result"] for event in parse_events(response) if event.get("type") == "run_finished"]
    return result


def repeat_orders(body):
    message = body["messages"][-1]
    return message["content"] if message["role"] == "tool" else call("shop_list_orders")


def test_refund_with_attachment_question_and_approval_survives_restart(start_service, provider, project):
    photo = create_png()
    provider.script(
        call("shop_list_orders"),
        call("ask_user", question="Which lamp?"),
        call("shop_refund_order", order_id="A-2"),
        "The floor lamp is refunded.",
    )
    with start_service() as (acme, globex):
        asked = get_result(acme.start_request("1", "My lamp arrived broken.", files={"files": ("lamp.png", photo)}))
        [question] = asked["pending"]
        assert (asked["halted"], question["args"]) == ("awaiting_input", {"question": "Which lamp?"})

        answer = {"type": "respond", "id": question["id"], "message": "The tall one."}
        assert globex.resume_request("1", answer).status_code == 409
        paused = get_result(acme.resume_request("1", answer))
        [refund] = paused["pending"]
        assert (paused["halted"], refund["args"]) == ("awaiting_approval", {"order_id": "A-2"})
        assert provider.requests[-1]["messages"][-1]["content"] == "The tall one."

    stored = b"".join(path.read_bytes() for path in (project / ".loopwright").glob("state.db*"))
    assert b"The tall one." in stored and b"shop-token" not in stored

    with start_service() as (acme, globex):
        approval = {"type": "approve", "id": refund["id"]}
        for request_id in "1", "acme:1":
            assert globex.resume_request(request_id, approval).status_code == 409
        assert acme.resume_request("1", answer | {"id": refund["id"]}).status_code == 409
        assert acme.list_refunded_orders() == []

        deltas = [
            event["text"] for event in parse_events(acme.resume_request("1", approval)) if event["type"] == "text_delta"
        ]
        assert len(deltas) > 1 and "".join(deltas) == "The floor lamp is refunded."
        assert get_result(acme.resume_request("1", approval))["output"] == "The floor lamp is refunded."
        assert (acme.list_refunded_orders(), globex.list_refunded_orders()) == (["A-2"], [])

    assert len(provider.requests) == 4
    for body in map(json.dumps, provider.requests):
        assert b64encode(photo).decode() in body and "shop-token" not in body


def test_concurrent_tenants_see_only_their_own_orders_and_memory(start_service, provider):
    provider.script(repeat_orders)
    with start_service() as tenants, ThreadPoolExecutor(10) as pool:
        requests = [(tenant, index) for index in range(10) for tenant in tenants]
        futures = [pool.submit(tenant.start_request, index, f"Orders of {tenant.name}?") for tenant, index in requests]
        for (tenant, index), future in zip(requests, futures, strict=True):
            order_ids = [order["id"] for order in json.loads(get_result(future.result())["output"])]
            assert order_ids == {"acme": ["A-1", "A-2"], "globex": ["G-1"]}[tenant.name]
            assert {event["run_id"] for event in parse_events(future.result())} == {f"{tenant.name}:{index}"}

    assert max(len(body["messages"]) for body in provider.requests) > 4  # Later runs had memory.
    for body in map(json.dumps, provider.requests):
        assert ("acme" in body or "A-1" in body) != ("globex" in body or "G-1" in body)


def test_monthly_cap_stops_one_tenant_and_not_the_other(start_service, provider):
    provider.script(text("Hello.", usage=usage(400, 2_499_900)), "Hello, Globex.")  # $4.9999 of $5.
    with start_service() as (acme, globex):
        assert get_result(acme.start_request("1", "Hello"))["halted"] is None
        capped = get_result(acme.start_request("2", "Hello again"))
        assert capped["halted"] == "max_cost" and "user_budget" in capped["reason"]
        assert acme.client.get("/usage").json() == {"cost_usd": pytest.approx(4.9999)}
        assert get_result(globex.start_request("1", "Hello"))["output"] == "Hello, Globex."
        assert 0 < globex.client.get("/usage").json()["cost_usd"] < 0.01


def test_client_recovers_from_refusal_disconnect_and_provider_error(start_service, provider):
    with start_service() as (acme, _):
        assert acme.start_request("1", "Hello", headers={"Authorization": "Bearer unknown"}).status_code == 401
        assert acme.start_request("1", "Hello", files={"files": ("a.png", bytes(11 * 1024 * 1024))}).status_code == 413
        response = acme.start_request("1", "Hello", files={"files": ("a.png", b"Not an image")})
        assert response.status_code == 422 and "a.png" in response.json()["detail"]
        assert provider.requests == []

        disconnected = Event()
        provider.script(lambda _: disconnected.wait(30) and "Hello.")
        with acme.client.stream("POST", "/requests/1", data={"message": "Hello"}) as response:
            assert next(response.iter_lines()) == "event: run_started"  # The model has not replied yet.
        disconnected.set()
        wait_until(lambda: acme.resume_request("1").status_code == 200)
        assert get_result(acme.resume_request("1"))["output"] == "Hello."
        assert acme.start_request("1", "Another message").status_code == 409

        provider.script(error(403, "The account is suspended."), "Hello again.")
        assert get_result(acme.start_request("2", "Hello"))["halted"] == "provider_error"
        assert get_result(acme.resume_request("2"))["output"] == "Hello again."
