import pytest

from loopwright import Agent, tool
from loopwright.models import model


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(model, "BACKOFF_SECONDS", 0.001)


class Harness:
    """An agent with a read and a write, and a record of the calls that they executed."""

    def __init__(self, provider, streams=False):
        self.provider, self.streams = provider, streams
        self.executed = []
        self.events = []

    def create_agent(self, **settings):
        @tool(side_effect="read")
        async def read(path: str, size: int = 10) -> str:
            """Read a file."""
            self.executed.append(("read", path))
            return (f"{path} holds words " * size)[: size * 10]

        @tool(side_effect="write")
        async def delete(path: str) -> str:
            """Delete a file."""
            self.executed.append(("delete", path))
            return "deleted"

        defaults = {"instructions": "Tidy up.", "tools": [read, delete], "storage": None}
        return Agent(**defaults | self.provider.settings | settings)

    def run_script(self, *replies, agent=None, input="Go", **settings):
        self.provider.script(*replies)
        agent = agent or self.create_agent(**settings)
        if not self.streams:
            return agent.run(input)
        self.events = []
        for event in agent.stream(input):
            self.events.append(event)
        return self.events[-1].result

    @property
    def last_prompt_text(self):
        """The last message of the last request."""
        return self.provider.requests[-1]["messages"][-1]["content"]

    @property
    def streamed_text(self):
        """The streamed text that was not withdrawn."""
        streamed_text = ""
        for event in self.events:
            if event.type == "text_withdrawn":
                streamed_text = ""
            elif event.type == "text_delta":
                streamed_text += event.text
        return streamed_text


@pytest.fixture
def harness(provider):
    return Harness(provider)


@pytest.fixture(params=["groq", "groq-stream", "openrouter", "openrouter-stream"])
def any_harness(request, provider):
    provider.flavour, _, streams = request.param.partition("-")
    return Harness(provider, bool(streams))
