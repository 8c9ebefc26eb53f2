"""Adapts a user's ToolSource to the guarantees of the built-in connections."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Operation, Tool, ToolContext, normalize_tool_name
from loopwright.tools.python.errors import convert_errors
from loopwright.tools.python.function import is_async, run_function
from loopwright.utils.json_schema import compile_schema


class CustomSource:
    """Validates what `source` returns, names its tools after the connection and converts their exceptions."""

    def __init__(self, name: str, source: Any) -> None:
        self._name = name
        self._source = source
        if inspect.isclass(source) or not callable(getattr(source, "get_tool", None)):
            actual = f"the class {source.__name__}" if inspect.isclass(source) else f"a {type(source).__name__}"
            raise ConfigError(
                f'Connection "{name}" must be an instance with `operations` and `get_tool`, not {actual}.'
            )
        with self._report_errors("operations"):
            self.operations: list[Operation] = list(source.operations)
            for operation in self.operations:
                _validate_operation(operation)
            for operation_id, count in Counter(operation.id for operation in self.operations).items():
                if count > 1:
                    raise ConfigError(f"the id {operation_id!r} occurs {count} times. Ids must be unique.")
        self._side_effects = {operation.id: operation.side_effect for operation in self.operations}

    def get_tool(self, operation_id: str) -> Tool:
        side_effect = self._side_effects[operation_id]
        with self._report_errors(f"get_tool({operation_id!r})"):
            tool = self._source.get_tool(operation_id)
            if not isinstance(tool, Tool):
                raise ConfigError(f"it returned a {type(tool).__name__}, not a loopwright.Tool.")
            # Globs read the Operation and the policy reads the Tool, so a mismatch could select a destructive tool.
            if tool.side_effect not in (None, side_effect):
                raise ConfigError(
                    f"side_effect is {tool.side_effect!r} on the Tool but {side_effect!r} on its Operation."
                )
            if not isinstance(tool.parameters, dict) or tool.parameters.get("type") != "object":
                raise ConfigError('`parameters` must be a JSON Schema with "type": "object".')
            compile_schema(tool.parameters, "`parameters`")

        async def call_tool(arguments: dict[str, Any], context: ToolContext) -> Any:
            # A copy, because the approval, the ledger and any retry refer to the original arguments.
            function = partial(tool.call, deepcopy(arguments), context)
            return await convert_errors(run_function(function, on_loop=is_async(tool.call)))

        name, operation = normalize_tool_name(f"{self._name}_{tool.name}"), f"{self._name}.{operation_id}"
        return replace(tool, name=name, call=call_tool, side_effect=side_effect, operation=operation)

    @contextmanager
    def _report_errors(self, member: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = error if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
            raise ConfigError(f'Connection "{self._name}", {member}: {reason}') from error


def _validate_operation(operation: Any) -> None:
    if not isinstance(operation, Operation):
        raise ConfigError(f"an item is a {type(operation).__name__}, not a loopwright.Operation.")
    if operation.side_effect not in (None, "read", "write", "destructive"):
        raise ConfigError(
            f'{operation.id!r} has side_effect={operation.side_effect!r}. Use "read", "write", "destructive" or None.'
        )
    if isinstance(operation.tags, str):
        raise ConfigError(f"{operation.id!r} has tags={operation.tags!r}. Use a tuple: ({operation.tags!r},).")
