"""A run under a host (the server, a parent graph or a plain `invoke`): its id, and what it starts from."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from uuid import NAMESPACE_URL, uuid4, uuid5

from langchain_core.runnables import RunnableConfig
from langgraph.runtime import get_runtime
from langgraph_sdk.auth.types import StudioUser

from loopwright.core.errors import ConfigError
from loopwright.core.result import Halted, Result, RunHalted
from loopwright.graph.langgraph_compat import ParentTask, get_parent_task, has_checkpointer, is_from_earlier_turn
from loopwright.graph.state import Context
from loopwright.runtime.context import RunRequest
from loopwright.runtime.continuation import lower_budget
from loopwright.settings.schema import AgentSettings
from loopwright.utils.json_values import from_json, stringify_large_integers, to_json


@dataclass(slots=True)
class _ParentInvocation:
    """What the agents in one invocation of a parent graph know about each other."""

    call_counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    """By the parent's task and its attempt: how many agents it has invoked."""
    visits: dict[str, dict[str, int]] = field(default_factory=dict)
    """By position in the parent: the index of each task that has run there."""
    untrusted_outputs: dict[int, bool] = field(default_factory=dict)
    """By the hash of an agent's output: whether it is untrusted."""
    halts: dict[int, tuple[ParentTask, AgentSettings, RunHalted]] = field(default_factory=dict)
    """By the hash of the caller's input: the task and the agent of a halt that left no output."""


@lru_cache(maxsize=10_000)
def _get_parent_invocation(key: object) -> _ParentInvocation:
    return _ParentInvocation()


def _pass_down(halted: Halted) -> RunHalted:
    return RunHalted(halted, f"The upstream agent halted ({halted}) and left no output.")


def read_context(settings: AgentSettings) -> Context | None:
    """Return the caller's context. Raise ConfigError if it sets a field that `context_overrides` does not allow."""
    runtime = get_runtime()
    if not isinstance(runtime.context, Context):  # A parent's context is its own, even if its fields have these names.
        return None
    allowed = settings.context_overrides
    if allowed is None and not _is_end_user(runtime.server_info and runtime.server_info.user):
        return runtime.context
    allowed = [*(allowed or ()), "secrets", "deps"]  # These replace no setting, and `read_dependencies` checks them.
    if refused := [name for name, value in runtime.context if name not in allowed and value not in (None, "")]:
        raise ConfigError(
            f"The context sets {', '.join(refused)}, which this caller may not change. "
            "The agent's context_overrides lists the fields that are allowed."
        )
    return runtime.context


def _is_end_user(user: Any) -> bool:
    """Whether the project's own `auth` identified `user`. The server itself admits Studio's, and may serialize it."""
    is_studio = isinstance(user, StudioUser) or getattr(user, "kind", None) == "StudioUser"
    return bool(user and user.identity) and not is_studio


def read_dependencies() -> tuple[Any, Any]:
    """Return the `secrets` and `deps` of the graph's context. Any other context, such as a parent's, is `deps`."""
    runtime: Any = get_runtime()
    context = runtime.context
    if not isinstance(context, Context):
        return None, context
    if runtime.server_info and (context.secrets is not None or context.deps is not None):
        raise ConfigError("A server stores a run's context, so it cannot hold secrets or deps. Set secrets_provider.")
    return context.secrets, context.deps


class InvocationPath:
    """Where in its host a run is. Under a parent graph, `config` is that of the parent's task."""

    def __init__(self, config: RunnableConfig) -> None:
        self._config = config
        self._input_hash = 0
        run_ids = config.get("configurable", {}).get("run_id"), config.get("metadata", {}).get("run_id")
        self.host_run_id = next(filter(None, run_ids), config.get("run_id"))
        self.parent = parent = get_parent_task(config)
        self._shared = _get_parent_invocation(parent.invocation) if parent else _ParentInvocation()
        attempt = (parent.namespace, parent.attempt) if parent else ("", 1)
        self._call_index = self._shared.call_counts[attempt]
        self._shared.call_counts[attempt] += 1

    def derive_run_id(self, agent_name: str) -> str:
        """Return the same id whenever the host retries this run, so that the ledger knows its writes."""
        if self.host_run_id:
            location = self._locate_in_host_run()
        elif self.parent:
            location = self.parent.namespace
        else:
            return str(uuid4())
        return str(uuid5(NAMESPACE_URL, f"{agent_name}|{location}|{self._call_index}"))

    def is_repeated_by_caller(self) -> bool:
        """A caller can reuse its run id for another request. A retry by a server or a `RetryPolicy` is the same one."""
        is_retry = bool(get_runtime().server_info or (self.parent and self.parent.attempt > 1))
        return bool(self.host_run_id) and not is_retry

    def _locate_in_host_run(self) -> str:
        """A retry can have new task ids, so a visit is identified by the nodes' names and its index there."""
        parts: list[Any] = [self.host_run_id, self._config.get("configurable", {}).get("thread_id")]
        if parent := self.parent:
            parts += [task.partition(":")[0] for task in parent.namespace.split("|")]
            parts += parent.path[:2]  # The branches of a fan-out may start in any order.
            if has_checkpointer(self._config):  # The retry continues from a checkpoint, past some visits.
                parts.append(parent.step)
        position = "|".join(map(str, parts))
        visits = self._shared.visits.setdefault(position, {})
        return f"{position}|{visits.setdefault(parent.namespace if parent else '', len(visits))}"

    def record_result(self, result: Result, settings: AgentSettings, *, untrusted: bool) -> None:
        if not self.parent:
            return
        self._shared.untrusted_outputs[hash(to_json(stringify_large_integers(result.output)))] = untrusted
        self._shared.halts.pop(self._input_hash, None)
        if result.halted and result.output is None:
            self._shared.halts[self._input_hash] = self.parent, settings, _pass_down(result.halted)

    async def _find_upstream_halt(
        self, settings: AgentSettings, state: Mapping[str, Any], config: RunnableConfig, parent: ParentTask
    ) -> RunHalted | None:
        if entry := self._shared.halts.get(self._input_hash):
            task, halted_agent, halt = entry
            return halt if task.is_before(parent) and halted_agent is not settings else None
        if not has_checkpointer(config):
            return None
        # The parent may have paused since the halt, so its state is consulted too.
        last = state.get("messages", [])[-1:]
        marks = {"halted": state.get("halted"), "messages": last and last[0].response_metadata.get("halted")}
        for channel, halted in marks.items():
            if halted and not await is_from_earlier_turn(channel, state[channel], config, parent):
                return _pass_down(halted)
        return None

    async def build_request(
        self, settings: AgentSettings, state: Mapping[str, Any], config: RunnableConfig
    ) -> RunRequest:
        runtime = get_runtime()
        user = runtime.server_info and runtime.server_info.user
        fields: dict[str, Any] = {"user": (user.identity or None) if user else None}  # Without `auth`, it is empty.
        if context := read_context(settings):
            fields["overrides"] = context.model_dump(exclude_none=True)
            fields["budget"] = lower_budget(settings.budget, context.budget) if context.budget else {}

        input, output, messages = state.get("input"), state.get("output"), state.get("messages")
        self._input_hash = hash(to_json([input, [m.id for m in messages or () if m.type == "human"][-1:]]))
        if self.parent and output in (None, "") and settings.input_field is None:  # A state may default to "".
            fields["upstream_halt"] = await self._find_upstream_halt(settings, state, config, self.parent)
        elif self.parent and settings.input_field is None:
            untrusted = self._shared.untrusted_outputs.get(hash(to_json(output)))  # None unless an agent produced it.
            if untrusted is not None or not await is_from_earlier_turn("output", output, config, self.parent):
                fields |= {
                    "source": "upstream",
                    "untrusted": bool(untrusted),
                    "caller_input": from_json(to_json(input)),
                }
                input = output
        if input is None and messages and messages[-1].type == "human":
            input, fields = messages[-1].text, fields | {"source": "messages"}
        return RunRequest.create(input, state.get("variables"), **fields)
