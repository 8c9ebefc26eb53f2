"""Evaluates a model's JMESPath query, with a bound on its work and a report of the fields that it did not find."""

from decimal import Context, Decimal, localcontext
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathTypeError
from jmespath.functions import Functions, signature
from jmespath.visitor import TreeInterpreter

from loopwright.core.errors import ToolError
from loopwright.utils.json_values import (
    ExactFloat,
    describe_shape,
    from_json,
    map_json,
    may_hold_long_number,
    to_text,
)

MAX_QUERY_CHARS = 2000
MAX_STEPS = 2_000_000
CHARS_PER_STEP = 20

_SYNTAX_HINT = "Put text in single quotes and numbers in backticks: sum([?status=='paid' && amount > `10`].amount)."
_EXPANDING_NODES = ("multi_select_list", "multi_select_dict", "function_expression")
# jmespath recognizes a number by the name of its class.
_QueryFloat = type("float", (ExactFloat,), {})


def evaluate_query(query: str, text: str) -> str:
    """Apply `query` to the JSON in `text`. Raises ToolError."""
    if len(query) > MAX_QUERY_CHARS:
        raise ToolError(f"The query is longer than the limit of {MAX_QUERY_CHARS} characters.")
    try:
        document = from_json(text)
    except ValueError:
        raise ToolError("This artifact is not JSON. Use search, or offset and length.") from None
    if may_hold_long_number(text):
        document = map_json(document, lambda leaf: _QueryFloat(str(leaf)) if isinstance(leaf, ExactFloat) else leaf)
    interpreter = _BoundedInterpreter()
    try:
        value = interpreter.visit(jmespath.compile(query).parsed, document)
    except JMESPathTypeError as error:  # Its own message quotes the whole value.
        expected, actual = " or ".join(error.expected_types), describe_shape(error.current_value)
        problem = f"{error.function_name}() takes {expected}, and got {actual}."
        raise ToolError(f"{problem} The artifact is {describe_shape(document)}.") from None
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise ToolError(f"The query is not valid JMESPath for this data: {error}\n{_SYNTAX_HINT}") from None

    # JMESPath reads an unknown field as null, so the sum of a misspelled field is 0.
    missing_names = " or ".join(f'"{name}"' for name, is_found in interpreter.fields.items() if not is_found)
    if missing_names:
        problem = f"There is no {missing_names} where the query looks. The artifact is {describe_shape(document)}."
        if not value:
            raise ToolError(f"The query gave {to_text(value)}. {problem} {_SYNTAX_HINT}")
        return f"[{problem}]\n{to_text(value)}"
    if value is None:
        return f"null\n[The artifact is {describe_shape(document)}.]"
    return to_text(value) or '""'


class _Functions(Functions):
    @signature({"types": ["array-number"]})
    def _func_sum(self, numbers: list[float]) -> Any:
        """Add in decimal, so that a total of prices has no binary rounding error."""
        with localcontext(Context(prec=100)):
            return _parse_number(str(sum(Decimal(str(number)) for number in numbers)))

    @signature({"types": ["string"]}, {"types": ["array-string"]})
    def _func_join(self, separator: str, items: list[str]) -> str:
        if len(separator) * len(items) > MAX_STEPS * CHARS_PER_STEP:
            raise _create_limit_error()
        return separator.join(items)


class _BoundedInterpreter(TreeInterpreter):
    """Counts each node that it visits and each value that it builds: every `[@, @]` doubles the data."""

    def __init__(self) -> None:
        super().__init__(jmespath.Options(custom_functions=_Functions()))
        self.fields: dict[str, bool] = {}
        """By the name of each field that was looked up: whether any object had it."""
        self._remaining_steps = MAX_STEPS

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        if node["type"] == "field" and not self.fields.get(name := node["value"]):
            self.fields[name] = isinstance(args[0], dict) and name in args[0]
        result = super().visit(node, *args, **kwargs)
        self._count_steps(result if node["type"] in _EXPANDING_NODES else None)
        return result

    def _count_steps(self, value: Any) -> None:
        self._remaining_steps -= 1 + (len(value) // CHARS_PER_STEP if isinstance(value, str) else 0)
        if self._remaining_steps < 0:
            raise _create_limit_error()
        if isinstance(value, dict):
            self._remaining_steps -= sum(map(len, value)) // CHARS_PER_STEP
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._count_steps(item)


def _parse_number(text: str) -> Any:
    number = from_json(text)
    return _QueryFloat(str(number)) if isinstance(number, ExactFloat) else number


def _create_limit_error() -> ToolError:
    return ToolError(f"The query exceeds the limit of {MAX_STEPS:,} steps. Filter first, or select fewer fields.")
