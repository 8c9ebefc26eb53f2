"""Images and PDFs, from the caller and from tools."""

import json
import subprocess
import sys
from base64 import b64encode
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command

from loopwright import Agent, AgentError, ConfigError, Middleware, RunError, tool
from loopwright.evals import case_from_run
from loopwright.models.providers import PROVIDERS
from loopwright.testing import ScriptedModel
from support.http_api import MockAPI, MockResponse
from support.media import create_pdf, create_png
from support.provider import call, error

VISION_MODEL = "qwen/qwen3.6-27b"


PNG, PDF = create_png(), create_pdf()
PNG_BASE64, PDF_BASE64 = b64encode(PNG).decode(), b64encode(PDF).decode()
IMAGE_BLOCK = {"type": "image", "base64": PNG_BASE64, "mime_type": "image/png"}
IMAGE_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_BASE64}"}}
PDF_PART = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF_BASE64}", "filename": "bill.pdf"}}
THREAD = {"configurable": {"thread_id": "1"}}


@tool(side_effect="read")
def capture():
    """Capture the screen."""
    return ["The login page.", IMAGE_BLOCK]


@tool(side_effect="write")
def refund(amount: int):
    """Pay money back."""
    return "Refunded."


APPROVAL = {"tools": [refund], "policy": {"rules": [{"action": "require_approval"}]}}


@pytest.fixture
def create_agent(provider):
    provider.flavour = "openrouter"
    Path("photo.png").write_bytes(PNG)
    Path("bill.pdf").write_bytes(PDF)
    return lambda **settings: Agent(**{"instructions": "Help.", "name": "desk"} | provider.settings | settings)


def list_media(request):
    contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    return [part for content in contents for part in content if part["type"] != "text"]


def count_stored(agent):
    return agent.definition.storage._database.query("SELECT count(*) FROM attachments")[0][0]


@pytest.mark.parametrize("settings", [{}, {"storage": None}, {"guardrails": {"input": "pii"}}])
def test_paths_reach_the_model_as_content_blocks(create_agent, provider, settings):
    provider.script("Seen.")
    assert create_agent(**settings).run("From a@b.com", attachments=["photo.png", Path("bill.pdf")]).output == "Seen."
    assert list_media(provider.requests[0]) == [IMAGE_PART, PDF_PART]


@pytest.mark.parametrize(
    "block",
    [
        IMAGE_BLOCK,
        IMAGE_PART,
        {"type": "image", "source_type": "base64", "data": PNG_BASE64, "mime_type": "image/jpeg"},
        {"type": "image", "mimeType": "image/png", "data": PNG_BASE64, "metadata": {"name": "a.png"}},
        {"type": "image", "source": {"type": "base64", "data": PNG_BASE64, "media_type": "image/png"}},
    ],
)
def test_every_block_format_works_in_run_and_in_the_graph(create_agent, provider, block):
    provider.script("Seen.", "Seen.")
    agent = create_agent(guardrails={"input": "pii"})
    agent.run(attachments=[block])
    agent.graph.invoke({"messages": [HumanMessage([{"type": "text", "text": "I am a@b.com"}, block])]})
    assert [list_media(request) for request in provider.requests] == [[IMAGE_PART]] * 2
    assert "a@b.com" not in json.dumps(provider.requests)


def test_chat_history_given_to_run_keeps_its_blocks(create_agent, provider):
    provider.script("Seen.")
    create_agent().run(messages=[HumanMessage([IMAGE_BLOCK]), ("ai", "And?"), HumanMessage(["This", PDF_PART])])
    assert list_media(provider.requests[0]) == [IMAGE_PART, PDF_PART]


def test_image_url_is_passed_to_the_provider(create_agent, provider):
    provider.script("Seen.")
    create_agent().run(attachments=[{"type": "image", "url": f"{provider.url}/a.png"}])
    assert list_media(provider.requests[0]) == [{"type": "image_url", "image_url": {"url": f"{provider.url}/a.png"}}]


def test_responses_api_gets_its_own_part_types(create_agent, provider, monkeypatch):
    monkeypatch.setitem(PROVIDERS, "openai", replace(PROVIDERS["openai"], base_url=provider.url))
    provider.flavour = "openai"
    provider.script("Seen.")
    create_agent(model="gpt-5").run("Look", attachments=["photo.png", "bill.pdf"])
    text, image, file = provider.requests[0]["input"][-1]["content"]
    assert (text["type"], file) == ("input_text", {"type": "input_file", **PDF_PART["file"]})
    assert image == {"type": "input_image", "image_url": IMAGE_PART["image_url"]["url"], "detail": "auto"}


def test_command_line_attaches_files(create_agent, provider):
    Path("desk.yaml").write_text(yaml.safe_dump({"instructions": "Help."} | provider.settings))
    provider.script("Seen.")
    arguments = ["run", "desk.yaml", "Look", "--attach", "photo.png", "--attach", "bill.pdf"]
    subprocess.run([sys.executable, "-m", "loopwright", *arguments], check=True)
    assert list_media(provider.requests[0]) == [IMAGE_PART, PDF_PART]


def test_langchain_model_gets_standard_blocks():
    model = ScriptedModel(["Seen."])
    Agent(instructions="Help.", model=model).run("Look", attachments=[IMAGE_BLOCK])
    assert model.requests[0][-1].content[1] == IMAGE_BLOCK


@pytest.mark.parametrize(
    ("attachments", "expected"),
    [
        ("photo.png", "must be a list"),
        (["missing.png"], "missing.png"),
        (["notes.txt"], "notes.txt has an unsupported type"),
        (["broken.pdf"], "damaged or encrypted PDF"),
        (["half.png", "half.png"], "the limit is 20 MB"),
        (["photo.png"] * 101, "limit of 100"),
        ([IMAGE_BLOCK | {"base64": "!"}], "not valid base64"),
        ([{"type": "file", "file_id": "file-1"}], "Cannot attach a content block of type 'file'"),
        ([PNG], "not a bytes"),
    ],
)
def test_invalid_attachment_is_refused_before_any_model_call(create_agent, attachments, expected):
    Path("notes.txt").write_text("Hello")
    Path("broken.pdf").write_bytes(PDF[:40])
    Path("half.png").write_bytes(PNG + bytes(11 * 2**20))
    with pytest.raises(ConfigError, match=expected):
        create_agent().run("Look", attachments=attachments)


def test_unsupported_block_fails_its_run_but_not_the_thread(create_agent, provider):
    graph = create_agent().graph.copy({"checkpointer": InMemorySaver()})
    with pytest.raises(ConfigError, match="unsupported type"):
        graph.invoke(
            {"messages": [HumanMessage([{"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"}])]}, THREAD
        )
    provider.script("Hello.")
    assert graph.invoke({"messages": [HumanMessage("Hi")]}, THREAD)["output"] == "Hello."
    assert "An attachment is not shown" in json.dumps(provider.requests)


def test_text_only_model_fails_on_the_input_and_gets_a_note_for_a_result(create_agent, provider):
    provider.flavour = "groq"
    with pytest.raises(AgentError, match=r"cannot read the attachment photo.png.*set model to one that reads"):
        create_agent().run("Look", attachments=["photo.png"])
    with pytest.raises(AgentError, match=r"cannot read the attachment bill.pdf"):
        create_agent(model=VISION_MODEL).run("Look", attachments=["bill.pdf"])
    provider.script(call("capture"), "I cannot see it.")
    create_agent(tools=[capture]).run("Look")
    assert "is not shown: this model cannot read it" in provider.requests[-1]["messages"][-1]["content"]


def test_fallback_reads_what_the_primary_cannot(create_agent, provider):
    provider.flavour = "groq"
    provider.script("Seen.")
    assert create_agent(fallback_models=[VISION_MODEL]).run(attachments=["photo.png"]).model == VISION_MODEL
    assert list_media(provider.requests[0]) == [IMAGE_PART]


def test_refusal_by_the_provider_fails_the_input_and_becomes_a_note_for_a_result(create_agent, provider):
    refusal = error(404, "No endpoints found that support image input")
    provider.script(refusal, call("capture"), refusal, "I cannot see it.")
    with pytest.raises(AgentError, match=r"support image input.*remove the attachment"):
        create_agent().run("Look", attachments=["photo.png"])
    assert create_agent(tools=[capture]).run("Look").output == "I cannot see it."
    assert "this model cannot read it" in provider.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("value", [["The login page.", IMAGE_BLOCK], IMAGE_BLOCK, PNG])
def test_tool_result_is_shown_after_all_results_and_recorded_as_a_note(create_agent, provider, value):
    def screenshot():
        """Capture the screen."""
        return value

    provider.script([call("screenshot"), call("refund", amount=1)], "Seen.")
    agent = create_agent(tools=[screenshot, refund], hide_step_details=True)
    result = agent.run("Look")
    assert list_media(provider.requests[1]) == [IMAGE_PART]
    assert f"[Attachment: image.png, image/png, {len(PNG)} bytes]" in str(result.tool_results()[0].result)
    assert PNG_BASE64[:200] not in repr(agent.timeline(result.run_id))


def test_mcp_image_reaches_the_model(create_agent, provider):
    Path("server.py").write_text(
        "from mcp.server.mcpserver import Image, MCPServer\nserver = MCPServer('charts')\n"
        "@server.tool()\ndef plot():\n    return ['A chart.', Image('photo.png')]\nserver.run()"
    )
    provider.script(call("charts_plot"), "Seen.")
    connection = {"mcp": {"command": sys.executable, "args": ["server.py"]}}
    with create_agent(connections={"charts": connection}, tools=["charts.plot"]) as agent:
        assert agent.run("Plot it").tool_results()[0].result[0] == "A chart."
    assert list_media(provider.requests[1]) == [IMAGE_PART]


def test_api_response_reaches_the_model(create_agent, provider):
    provider.script(call("files_get"), "Seen.")
    with MockAPI() as api:
        api.answers["/photo"] = MockResponse(PNG, headers={"Content-Type": "application/octet-stream"})
        http = {"base_url": api.url, "operations": {"get": {"method": "GET", "path": "/photo"}}}
        create_agent(connections={"files": {"http": http}}, tools=["files.get"]).run("Look")
    assert list_media(provider.requests[1]) == [IMAGE_PART]


def test_result_attachment_that_does_not_fit_the_context_becomes_a_note():
    def download():
        """Download the contract."""
        return create_pdf(100)

    reply = {"name": "download", "args": {}, "id": None}
    model = ScriptedModel([reply, "Too long."], profile={"max_input_tokens": 20_000})
    assert Agent(instructions="Help.", tools=[download], model=model).run("Read it").context_trimmed
    assert "does not fit the context" in model.requests[1][-1].text


def test_attachment_counts_against_the_budget(create_agent):
    Path("long.pdf").write_bytes(create_pdf(10))
    assert create_agent(budget={"max_tokens": 20_000}).run("Read", attachments=["long.pdf"]).halted == "max_tokens"


def test_attachment_is_stored_once_and_survives_a_pause(create_agent, provider, storage_url):
    provider.script(call("refund", amount=1), "Done.")
    paused = (agent := create_agent(storage=storage_url, **APPROVAL)).run("Refund", attachments=["photo.png"])
    assert PNG_BASE64[:200] not in repr(agent.definition.storage.checkpointer.get_values(paused.run_id))
    Path("photo.png").unlink()
    create_agent(storage=storage_url, **APPROVAL).resume(paused.run_id, [{"type": "approve"}])
    assert (list_media(provider.requests[1]), count_stored(agent)) == ([IMAGE_PART], 1)


def test_host_checkpoints_hold_a_reference_after_the_first_step(create_agent, provider):
    provider.script(call("refund", amount=1), "Done.", "Still here.")
    graph = create_agent(**APPROVAL).graph.copy({"checkpointer": InMemorySaver()})
    graph.invoke({"messages": [HumanMessage(["Refund", IMAGE_BLOCK])]}, THREAD)
    graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    graph.invoke({"messages": [HumanMessage("And now?")]}, THREAD)
    assert [list_media(request) for request in provider.requests] == [[IMAGE_PART]] * 3
    assert sum(PNG_BASE64 in repr(state.values) for state in graph.get_state_history(THREAD)) == 1


def test_parent_graph_keeps_its_own_blocks(create_agent, provider):
    provider.script("Seen.")
    parent = StateGraph(MessagesState).add_node("desk", create_agent().graph).set_entry_point("desk").compile()
    state = parent.invoke({"messages": [HumanMessage([IMAGE_BLOCK])]})
    assert (state["messages"][0].content, list_media(provider.requests[0])) == ([IMAGE_BLOCK], [IMAGE_PART])


def test_subagent_sees_the_attachments_of_the_input(create_agent, provider):
    provider.script(call("reader", input="Read it"), "A bill.", "Done.")
    agent = create_agent(tools=[create_agent(name="reader")])
    agent.run("Look", attachments=["bill.pdf"])
    assert (list_media(provider.requests[1]), count_stored(agent)) == ([PDF_PART], 1)


def test_memory_keeps_an_attachment_until_it_is_pruned_or_forgotten(create_agent, provider, storage_url):
    provider.script(lambda request: "Seen.")
    agent = create_agent(storage=storage_url, memory_key="ann")
    agent.run("Look", attachments=["photo.png"])
    agent.run("Again")
    assert list_media(provider.requests[1]) == [IMAGE_PART]
    agent.definition.storage.prune(0)
    agent.run("And this", attachments=["bill.pdf"])
    assert list_media(provider.requests[2]) == [PDF_PART]
    assert "photo.png is no longer stored" in json.dumps(provider.requests[2])
    assert (count_stored(agent), agent.forget("ann"), count_stored(agent)) == (1, True, 0)


def test_run_with_attachments_cannot_become_an_eval_case(create_agent, provider):
    provider.script("Seen.")
    agent = create_agent()
    with pytest.raises(RunError, match="has attachments"):
        case_from_run(agent.definition.storage, agent.run(attachments=["photo.png"]).run_id)


def test_crashed_run_restarts_from_its_record_with_its_attachments(create_agent, provider):
    class CrashOnce(Middleware):
        async def before_agent(self, state, context):
            raise OSError("The process ended.")

    with pytest.raises(OSError, match="ended"):
        create_agent(middleware=[CrashOnce()]).run("Look", attachments=["photo.png"], run_id="1")
    provider.script("Seen.")
    assert create_agent().resume("1").output == "Seen."
    assert list_media(provider.requests[0]) == [IMAGE_PART]


def test_repeated_run_id_needs_the_same_attachments(create_agent, provider):
    provider.script("Seen.")
    agent = create_agent()
    for _ in range(2):
        assert agent.run("Look", attachments=["photo.png"], run_id="1").output == "Seen."
    with pytest.raises(RunError, match="different attachments"):
        agent.run("Look", attachments=["bill.pdf"], run_id="1")
