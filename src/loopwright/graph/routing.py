"""Which node runs next."""

from typing import Literal

from loopwright.runtime.conversation import Conversation
from loopwright.runtime.state import PrivateState, RunState


def route_after_prepare(state: RunState) -> Literal["model", "final_output"]:
    return "final_output" if state["private"].stop_reason else "model"


def route_after_model(state: RunState) -> Literal["tool", "approval", "validator", "model", "final_output"]:
    private, conversation = state["private"], Conversation(state["messages"], state["private"])
    if private.stop_reason:
        is_closing_answer = private.stop_reason["halted"] == "max_iterations" and conversation.has_answer()
        return "validator" if is_closing_answer else "final_output"
    if conversation.has_answer():
        return "validator"
    if not conversation.has_open_calls():  # The reply was unusable.
        return "model"
    if is_iteration_limit_reached(private):  # The calls are not run, and the model is asked for a closing answer.
        return "model"
    return "approval" if private.pending else "tool"


def route_after_tool(state: RunState) -> Literal["model", "warn", "validator", "approval", "final_output"]:
    private = state["private"]
    if private.stop_reason:
        return "final_output"
    if private.pending:
        return "approval"
    if private.direct_result or Conversation(state["messages"], private).has_answer():
        return "validator"
    return "warn" if is_warning_due(private) else "model"


def route_after_validator(state: RunState) -> Literal["model", "final_output"]:
    private = state["private"]
    is_final = private.stop_reason and not Conversation(state["messages"], private).is_edited_since_output()
    return "final_output" if is_final else "model"


def is_iteration_limit_reached(private: PrivateState) -> bool:
    return private.iterations >= private.max_iterations


def is_warning_due(private: PrivateState) -> bool:
    threshold = private.warning_threshold
    return threshold is not None and private.iterations > threshold and not private.warning_sent
