"""What the model sees of a Python tool's name, docstring, annotations and result."""

import base64
from functools import partial
from typing import Annotated, NotRequired, TypedDict, Unpack

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages.content import create_image_block
from langchain_core.tools import StructuredTool
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel, ConfigDict, Field

from loopwright import Agent, ConfigError, tool
from loopwright.testing import call
from loopwright.tools.python import build_python_tool
from support.one_call import observe_call
from support.scripted import create_scripted_agent, get_offered_tools

IMAGE = base64.b64encode(b"x" * 7500).decode()


class Options(TypedDict):
    size: Annotated[int, "In bytes."]
    token: NotRequired[str]


class Node(TypedDict):
    name: str
    children: "NotRequired[list[Node]]"


@pytest.mark.parametrize(
    ("section", "prose"),
    [
        ("Args:\n    name: Part of\n        the name.", "Call it once.\n\nNotes:\n    Slow.\n\nWarning:\n    Billed."),
        ("Args:\n    name (str): Part of the name.", "Raises:\n    KeyError: If there is none."),
        (":param name: Part of the name.\n:type name: str", "Call it once.\n\n.. warning:: Billed.\n:returns: Ids."),
        ("Parameters\n----------\nname : str\n    Part of the name.", "Call it once.\n\nNotes\n-----\nSlow."),
        ("Parameters\n----------\nname\n    Part of the name.", "Warning: billed.\n\nReturns\n-------\nids : list"),
    ],
)
def test_description_keeps_everything_but_the_parameters(section, prose):
    def find(name: str): ...

    find.__doc__ = f"Find players.\n\n{section}\n\n{prose}"
    built_tool = build_python_tool(find)
    assert built_tool.description == f"Find players.\n\n{prose}"
    assert built_tool.parameters["properties"]["name"]["description"] == "Part of the name."


def test_docstring_entry_of_a_bound_keyword_is_hidden():
    def find(token: str, **filters: str):
        """Find players.

        Args:
            token: The secret.
            **filters: Columns to match.
        """

    assert build_python_tool(partial(find, token="x")).description == "Find players.\n\n**filters: Columns to match."


def test_annotated_text_is_a_description():
    def find(name: Annotated[str, "A name."], tags: list[Annotated[str, "A tag."]] | None = None): ...

    properties = build_python_tool(find).parameters["properties"]
    assert properties["name"] == {"type": "string", "description": "A name."}
    assert properties["tags"]["anyOf"][0]["items"]["description"] == "A tag."


def test_unpacked_keywords_are_parameters():
    def save(**options: Unpack[Options]):
        return options

    assert build_python_tool(partial(save, token="x")).parameters == {
        "type": "object",
        "properties": {"size": {"type": "integer", "description": "In bytes."}},
        "required": ["size"],
        "additionalProperties": False,
    }
    assert observe_call(save, {"size": "3"}) == '{"size":3}'


def test_variable_keywords_keep_their_type():
    def grade(**marks: int):
        return marks

    assert build_python_tool(grade).parameters["additionalProperties"] == {"type": "integer"}
    assert observe_call(grade, {"art": "3"}) == '{"art":3}'
    assert "Invalid arguments" in observe_call(grade, {"art": "good"})


def test_standard_typed_dict_is_a_parameter():
    def save(options: Options | None = None, tree: Node | None = None):
        return [options, tree]

    tree = {"name": "a", "children": [{"name": "b"}]}
    assert observe_call(save, {"options": {"size": 1}, "tree": tree}) == (
        '[{"size":1},{"name":"a","children":[{"name":"b"}]}]'
    )
    assert "Invalid arguments" in observe_call(save, {"options": {}})


@pytest.mark.parametrize("callbacks", [None, [BaseCallbackHandler()]])
def test_langchain_tool_with_an_alias_is_callable(callbacks):
    class Refund(BaseModel):
        model_config = ConfigDict(extra="forbid")
        amount: int = Field(alias="Amount")

    refund = StructuredTool.from_function(
        lambda amount: amount + 1, name="refund", description="Refund.", args_schema=Refund, callbacks=callbacks
    )
    [name] = build_python_tool(refund).parameters["properties"]
    assert observe_call(refund, {name: 4}) == "5"


@pytest.mark.parametrize(
    "names", [("查询订单", "取消订单"), ("найти_заказ", "отменить_заказ"), ("é" + "x" * 60, "à" + "x" * 60)]
)
def test_non_ascii_names_stay_distinct(names):
    functions = [partial(lambda name: name, name=name) for name in names]
    for function, name in zip(functions, names, strict=True):
        function.func.__name__ = name
    second = build_python_tool(functions[1])
    assert second.description == names[1] and len(second.name) <= 64
    assert (
        create_scripted_agent(call(second.name), "done", tools=functions).run("go").tool_results()[0].result == names[1]
    )


def tool_search(topic: str):
    return f"found {topic}"


@pytest.mark.parametrize("mode", [False, "auto"])
def test_tool_may_be_named_tool_search_while_search_is_off(mode):
    agent = create_scripted_agent(call("tool_search", topic="saws"), "done", tools=[tool_search], tool_search=mode)
    assert agent.run("go").tool_results()[0].result == "found saws"
    assert list(get_offered_tools(agent)["tool_search"]["parameters"]["properties"]) == ["topic"]


def test_tool_search_is_reserved_while_search_is_on():
    with pytest.raises(ConfigError, match="tool_search: false"):
        create_scripted_agent(tools=[tool_search], tool_search=True)


@pytest.mark.parametrize(
    "block",
    [
        create_image_block(base64=IMAGE, mime_type="image/png"),
        {"type": "image", "source_type": "base64", "data": IMAGE, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "data": IMAGE, "media_type": "image/png"}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
        {"type": "image", "url": f"data:image/png;base64,{IMAGE}"},
        {"type": "image", "data": IMAGE, "mimeType": "image/png"},
        {"type": "media", "data": IMAGE, "mime_type": "image/png"},
        {"type": "document", "source": {"type": "base64", "data": IMAGE, "media_type": "image/png"}},
        {"type": "file", "file": {"file_data": f"data:image/png;base64,{IMAGE}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}"},
    ],
)
@pytest.mark.parametrize("wrap", [langchain_tool, lambda function: function])
def test_image_block_becomes_a_note(wrap, block):
    def capture():
        """Capture the screen."""
        return [{"type": "text", "text": "The login page."}, block]

    observation = observe_call(wrap(capture))
    assert "The login page." in observation and "<image/png, 7500 bytes, not shown>" in observation
    assert len(observation) < 200


def test_data_that_resembles_a_block_is_unchanged():
    def list_files():
        return [{"type": "file", "source": "upload", "data": "abc"}, {"type": ["image"]}, 0]

    assert observe_call(list_files) == '[{"type":"file","source":"upload","data":"abc"},{"type":["image"]},0]'


def test_tool_named_tool_search_keeps_automatic_search_off(provider):
    provider.script("done")
    long_tool = tool(tool_search, description="word " * 40_000)
    Agent(instructions="Help.", tools=[long_tool], **provider.settings).run("go")
    [offered_tool] = provider.requests[0]["tools"]
    assert list(offered_tool["function"]["parameters"]["properties"]) == ["topic"]


@pytest.mark.parametrize(
    "record",
    [
        {"type": "file", "data": "Dear Ann", "mime_type": "text/plain"},
        {"type": "image", "data": "Dear Ann", "format": "portrait"},
        {"type": "document", "source": {"type": "text", "data": "Dear Ann", "media_type": "text/plain"}},
        {"type": "image", "url": "https://example.com/Dear Ann.png"},
    ],
)
def test_record_without_base64_data_is_kept(record):
    assert "Dear Ann" in observe_call(tool(lambda: record, name="load"), name="load")
