"""Two Aegra instances that share PostgreSQL and Redis, with the agents' own storage on PostgreSQL too.

AEGRA is the path of the executable, as `scripts/install-aegra` prints it. `redis-server` must be on the path.
"""

import os
import subprocess
import threading
from contextlib import ExitStack

import pytest
from langgraph_sdk import get_sync_client

from support.http_api import MockResponse
from support.serving import ServerProcess, find_free_port, open_project, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.timeout(400)]


class Cluster:
    def __init__(self, sample, stack, environment):
        self.sample, self._stack, self._environment = sample, stack, environment

    def start_instance(self):
        """Return a new instance and a client for it."""
        server = ServerProcess([os.environ["AEGRA"], "serve"], self.sample.directory, **self._environment)
        self._stack.enter_context(server)
        return server, self._stack.enter_context(get_sync_client(url=server.url))


@pytest.fixture
def cluster(project, postgres_server, postgres_url):
    if "AEGRA" not in os.environ:
        pytest.fail("Set AEGRA to what scripts/install-aegra prints.")
    with ExitStack() as stack:
        port = find_free_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).terminate)
        aegra_database = f"aegra_{port}"
        postgres_server.execute(f"CREATE DATABASE {aegra_database}")
        environment = {
            "LOOPWRIGHT_STORAGE": postgres_url,
            "DATABASE_URL": postgres_server.url(aegra_database),
            "REDIS_BROKER_ENABLED": "true",
            "REDIS_URL": f"redis://127.0.0.1:{port}/0",
            # So that a dead instance is detected in seconds.
            "LEASE_DURATION_SECONDS": "6",
            "HEARTBEAT_INTERVAL_SECONDS": "1",
            "REAPER_INTERVAL_SECONDS": "1",
        }
        yield Cluster(stack.enter_context(open_project(project)), stack, environment)


def build_input(text):
    return {"input": text, "variables": {"player": "p1"}}


def build_decision(decision_type):
    return {"resume": {"decisions": [{"type": decision_type}]}}


def test_a_run_paused_on_one_instance_is_resumed_on_another(cluster):
    # Either instance may take a job, so only one is running whenever a job is submitted.
    first, first_client = cluster.start_instance()
    thread = first_client.threads.create()["thread_id"]
    paused = first_client.runs.wait(thread, "keyed", input=build_input("post once"))
    assert (paused["__interrupt__"][0]["value"]["action_requests"][0]["name"], cluster.sample.get_posted_notes()) == (
        "bank_post",
        [],
    )
    _, second_client = cluster.start_instance()
    first.kill()

    state = second_client.runs.wait(thread, "keyed", command=build_decision("approve"))
    assert (state["output"], cluster.sample.get_posted_notes()) == ("That is all done.", ["once"])


@pytest.mark.parametrize("agent", ["unattended", "keyed"])
def test_killing_an_instance_during_a_write_repeats_nothing_and_loses_no_turn(cluster, agent):
    sample, killed = cluster.sample, threading.Event()
    sample.api.answers["/notes"] = lambda request: killed.wait() and MockResponse({"done": True})
    first, first_client = cluster.start_instance()
    first_client.runs.wait(first_client.threads.create()["thread_id"], agent, input=build_input("before"))
    thread = first_client.threads.create()["thread_id"]
    if agent == "keyed":  # The killed job is the approval, which `client` must not apply to the next pause.
        first_client.runs.wait(thread, agent, input=build_input("post once"))
        first_client.runs.create(thread, agent, command=build_decision("approve"))
    else:
        first_client.runs.create(thread, agent, input=build_input("post once"))
    wait_until(sample.get_posted_notes)
    _, client = cluster.start_instance()
    first.kill()
    killed.set()

    wait_until(lambda: client.threads.get(thread)["status"] != "busy")
    [request] = client.threads.get_state(thread)["interrupts"]
    assert "outcome is unknown" in request["value"]["action_requests"][0]["description"]
    assert client.runs.wait(thread, agent, command=build_decision("reject"))["output"] == "That is all done."
    assert sample.get_posted_notes() == ["once"]

    state = client.runs.wait(client.threads.create()["thread_id"], agent, input=build_input("after"))
    assert state["memory"] == {"key": "p1", "turns": 2}
    assert [text for text in sample.get_last_prompt() if text in ("before", "post once")] == ["before", "post once"]


def test_runs_on_one_key_through_two_instances_keep_every_turn(cluster):
    clients = [cluster.start_instance()[1] for _ in range(2)]
    runs = []
    for index in range(12):
        client = clients[index % 2]
        thread = client.threads.create()["thread_id"]
        runs.append((thread, client.runs.create(thread, "unattended", input=build_input(f"post {index}"))["run_id"]))
    assert [clients[0].runs.join(*run)["output"] for run in runs] == ["That is all done."] * 12

    state = clients[1].runs.wait(clients[1].threads.create()["thread_id"], "unattended", input=build_input("after"))
    assert (state["memory"]["turns"], sorted(map(int, cluster.sample.get_posted_notes()))) == (12, list(range(12)))
