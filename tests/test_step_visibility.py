import pytest

from loopwright import tool
from loopwright.testing import call
from support.scripted import create_scripted_agent


@tool(side_effect="read")
def find_account(query: str) -> str:
    return "private result"


def get_stream_and_timeline(**settings):
    child = create_scripted_agent(
        call("find_account", query="private query"), "private finding", name="subagent", tools=[find_account]
    )
    replies = call("subagent", input="private task"), call("subagent", input="private again"), RuntimeError("down")
    agent = create_scripted_agent(*replies, tools=[child], budget={"max_tool_calls": 2}, **settings)
    events = list(agent.stream("Go"))
    return repr([event.to_dict() for event in events]), repr(agent.timeline(events[0].run_id))


@pytest.mark.parametrize(
    ("settings", "shows_names", "shows_details"),
    [({}, True, True), ({"hide_step_details": True}, True, False), ({"show_steps_to_user": False}, False, False)],
)
def test_the_step_settings_filter_the_stream_and_never_the_timeline(settings, shows_names, shows_details):
    streamed, timeline = get_stream_and_timeline(**settings)
    assert ("find_account" in streamed, "subagent" in streamed, "private" in streamed) == (
        shows_names,
        shows_names,
        shows_details,
    )
    assert all(word in timeline for word in ("find_account", "private query", "private result", "private finding"))
