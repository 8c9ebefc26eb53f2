"""What the model reads after one tool call."""

from loopwright import Agent
from loopwright.testing import ScriptedModel, call


def observe_call(tool, arguments=None, *, name=None, run=None, **settings):
    name = name or getattr(tool, "name", None) or tool.__name__
    model = ScriptedModel([call(name, **(arguments or {})), "done"])
    with Agent(instructions="Work.", model=model, tools=[tool], storage=None, **settings) as agent:
        assert agent.run("go", **(run or {})).output == "done"
    return model.requests[-1][-1].content
