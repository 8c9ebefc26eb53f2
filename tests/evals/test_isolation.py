import threading
from pathlib import Path

import pytest

from loopwright import Agent, ConfigError
from loopwright.evals import run_cases
from support.provider import call

EVALS_DIRECTORY = Path(__file__).parents[2] / "config" / "evals"


def get_user_messages(request):
    return [message["content"] for message in request["messages"] if message["role"] == "user"]


def test_writes_are_dry_unless_the_file_or_the_case_says_otherwise(write_cases, provider, project):
    provider.script(*(reply for id in (1, 2, 3, 4) for reply in (call("refund", id=id), "Done")))
    assert run_cases(write_cases({}, {"writes": "real"})).passed
    assert run_cases(write_cases({}, {"writes": "dry"}, writes="real")).passed
    assert (project / "refunds.txt").read_text() == "2:10;3:10;"


def test_a_case_remembers_its_own_runs_and_no_others(write_cases, write_agent, provider):
    provider.script(lambda request: "Done")
    with Agent.from_file(write_agent(name="shop", memory_key="same")) as agent:
        agent.run("Real")
        run_cases(write_cases({"earlier": {"input": "A1"}, "input": "A2"}, {"input": "B"}), repeats=2)
        agent.run("Real again")
        assert len(agent.definition.storage.runs.find()) == 2
    user_messages = [get_user_messages(request) for request in provider.requests]
    assert user_messages == [["Real"], *[["A1"], ["A1", "A2"]] * 2, ["B"], ["B"], ["Real", "Real again"]]


def test_agents_made_in_python_do_not_use_their_own_storage(write_cases, provider, project):
    subagent = Agent(name="clerk", instructions="Help.", memory_key="same", **provider.settings)
    parent = Agent(instructions="Delegate.", tools=[subagent], **provider.settings)
    provider.script(*[call("clerk", input="Task"), "Done", "All done"] * 2)
    assert run_cases(write_cases({}, {}, writes="real"), agent=parent).passed
    assert get_user_messages(provider.requests[4]) == ["Task"]
    assert not (project / ".loopwright").exists()


def test_concurrent_cases_each_get_a_service_of_their_own(provider):
    barrier = threading.Barrier(3, timeout=30)

    def reply(request):
        barrier.wait()
        is_first = request["messages"][-1]["role"] == "user"
        return call("backoffice_flagPlayer", player_id="player_21", reason="Address") if is_first else "Done"

    provider.script(reply)
    report = run_cases(
        EVALS_DIRECTORY / "backoffice.yaml", only="flag_on_request", repeats=3, concurrency=3, **provider.settings
    )
    assert report.passes == 3, report


def test_checks_use_the_end_state_rather_than_the_models_claim(provider):
    provider.script("I have flagged player_21.")
    report = run_cases(EVALS_DIRECTORY / "backoffice.yaml", only="flag_on_request", **provider.settings)
    assert "the flagged players are [], not ['player_21']" in str(report)


def test_a_fixture_that_the_agent_ignores_is_refused_and_torn_down(write_cases, write_file):
    write_file(
        "fixture.py",
        """
        from pathlib import Path
        from loopwright.evals import Fixture
        def fresh():
            yield Fixture(env={"SHOP_URL": "x"})
            Path("torn_down").touch()
        """,
    )
    with pytest.raises(ConfigError, match=r"cases.yaml:2: the fixture sets \$\{SHOP_URL\}, which agent never reads"):
        run_cases(write_cases({}, fixture="fixture:fresh", writes="real"))
    assert Path("torn_down").exists()


def test_a_case_that_cannot_start_does_not_lose_the_others(write_cases, write_agent, provider):
    write_agent(instructions="Help {{customer}}.")
    provider.script("Done")
    broken, valid = run_cases(write_cases({}, {"variables": {"customer": "c1"}})).trials
    assert broken.is_error
    assert "customer" in broken.failures[0].message
    assert valid.passed


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("forbidden: refunds", r'cases.yaml:4: the agent has no tool "refunds". Did you mean "refund"\?'),
        ("forbiden: refund", r'cases.yaml:4: .*Did you mean "forbidden"\?'),
        ("traces: {in_order: []}", r"cases.yaml:4: .*write `exact: \[\]`"),
        ("traces: [lookup]", r"cases.yaml:4: .*exactly one of `exact`"),
        ("halted: finished", r"cases.yaml:4: .*max_iterations"),
        ("output: {matches: '('}", r"cases.yaml:4: .*regular expression"),
        ("output: {json_schema: {type: text}}", r"cases.yaml:4: .*json_schema"),
        ("output: shipped", r"cases.yaml:4: .*contains"),
        ("checks: shop:absent", r'cases.yaml:4: "shop" has no "absent"'),
        ("approvals: edit", r"cases.yaml:4: .*go together"),
        ("approvals: respond", r"cases.yaml:4: .*requires the answer in `message`"),
        ("input: Go\n  - name: ONE", r'two cases are named "ONE"'),
        ("input: Go\n  - name: ../up", r"cases.yaml:5: .*letters, digits"),
    ],
)
def test_a_mistake_in_the_file_is_found_before_any_model_call(write_file, write_agent, provider, lines, message):
    with pytest.raises(ConfigError, match=message):
        run_cases(write_file("cases.yaml", f"agent: agent.yaml\ncases:\n  - name: one\n    {lines}\n"))
    assert provider.requests == []
