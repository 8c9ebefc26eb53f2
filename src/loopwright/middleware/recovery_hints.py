"""A next step for the model, after two mistakes from which a small model does not recover alone.

The hint is a user message, which such a model acts on, where it would only comment on a tool's result. So it may quote
the user and the model, and never a result. It is for one request: in the conversation, it would be obeyed again.
"""

import re
from collections.abc import Iterator
from itertools import chain, takewhile

from langchain_core.messages import HumanMessage, ToolMessage

from loopwright.core.model import ModelResponse
from loopwright.core.tool import ToolSpec
from loopwright.middleware.base import Middleware, ModelHandler, ModelRequest
from loopwright.middleware.information_tools import SECTIONS
from loopwright.runtime.state import FinishedCall
from loopwright.utils.json_values import from_json, to_json

DEFERRED = "Not run, and its arguments were discarded: you wrote them before you had the results of the look-ups."
NOT_FOUND = re.compile(r"not ?found|no such|does not exist", re.IGNORECASE)
IDENTIFIER = re.compile(r"(?=.*\d)[\w-]{1,64}")


class RecoveryHintsMiddleware(Middleware):
    async def wrap_model_call(self, request: ModelRequest, handler: ModelHandler) -> ModelResponse:
        if hint := next(_iter_hints(request), None):
            request = request.override(messages=[*request.messages, HumanMessage(hint)])
        return await handler(request)


def _iter_hints(request: ModelRequest) -> Iterator[str]:
    context = request.context
    latest = takewhile(lambda message: message.type == "tool", reversed(context.conversation.messages))
    call_ids = {message.tool_call_id for message in latest if isinstance(message, ToolMessage)}
    calls = [c for c in context.private.finished_calls[-len(call_ids) :] if c["id"] in call_ids and c["status"] != "ok"]
    specs = {spec.name: spec for spec in request.tools} if calls else {}
    calls = [call for call in calls if call["name"] in specs]
    if failures := [call for call in calls if call["status"] == "failed"]:
        for call in failures:
            yield from _iter_invented_id_hints(request, call, specs[call["name"]])
    elif deferred := dict.fromkeys(c["name"] for c in calls if (c["status"], c["text"]) == ("not_run", DEFERRED)):
        yield (
            f"Now call {' and '.join(deferred)}, with arguments taken from these results. Do not explain. "
            "Skip it only if the results show that my request does not need it."
        )


def _iter_invented_id_hints(request: ModelRequest, call: FinishedCall, spec: ToolSpec) -> Iterator[str]:
    """A read call found nothing under an id that nobody gave the model. That says nothing about the real id."""
    context = request.context
    tool = context.tools.catalog.tools.get(call["name"])
    if tool is None or not tool.reads or tool.subagent or not NOT_FOUND.search(call["text"]):
        return
    results = [finished["text"] for finished in context.private.list_finished_calls() if finished["status"] == "ok"]
    task = context.conversation.messages[0].text
    inputs = [message.text for message in context.conversation.get_durable_messages() if message.type == "human"]
    remembered = (message.text for message in chain(*request.history))
    information = context.data.get(SECTIONS, {}).values()
    known = "\n".join([*inputs, request.instructions, to_json(spec), *results, *information, *remembered])
    for name, value in from_json(call["arguments"]).items():
        if not isinstance(value, str) or not IDENTIFIER.fullmatch(value) or name in tool.settings.restrictions:
            continue
        if name not in spec.parameters.get("properties", ()) or re.search(rf"(?<![\w-]){value}(?![\w-])", known):
            continue
        if full_id := re.search(rf"\b\w{{1,32}}[_-]{value}\b", task):
            yield f'I wrote "{full_id[0]}", not "{value}". Call {tool.name} again with {name} "{full_id[0]}".'
        elif any(f'"{name}"' in result for result in results):
            yield f'You made up the {name} "{value}". Call {tool.name} again with a {name} from the results above.'
        else:
            yield (
                f'You made up the {name} "{value}". First call the other tool that returns the real {name}. '
                "If there is none, tell me that you need it."
            )
