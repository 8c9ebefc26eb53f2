"""The schema of a cases file, its loader and its fixture."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from loopwright.core.result import CallStatus, Halted
from loopwright.settings.base import AnyCase, OneOrMany, Section, create_key_error
from loopwright.settings.loading import Source
from loopwright.utils.documents import read_document
from loopwright.utils.importing import import_object
from loopwright.utils.json_schema import compile_schema

MAX_CASES_FILE_BYTES = 10_000_000

Order = Literal["exact", "in_order", "any_order"]
Writes = Annotated[Literal["dry", "real"], AnyCase]
Substrings = Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany]


def _allow_shorthand(key: str) -> BeforeValidator:
    """Accept a scalar as shorthand for a mapping with the single key `key`."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


def _validate_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    compile_schema(schema, "it")
    return schema


def _validate_case_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w -]{0,99}", name):
        raise ValueError("it also names a file, so use up to 100 letters, digits, spaces, `_` and `-`")
    return name


class CallPattern(Section):
    tool: str
    """A name or a glob, as the model sees it or as `connection.operation`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """A subset of the call's arguments."""


class ExpectedCall(CallPattern):
    status: Annotated[CallStatus, AnyCase] | None = None
    """What came of the call. Default: it succeeded."""


class ForbiddenCall(CallPattern):
    allow_attempts: bool = False
    """Pass if the model asks for it, so long as it is stopped."""


ExpectedCalls = Annotated[list[Annotated[ExpectedCall, _allow_shorthand("tool")]], OneOrMany]


class Trace(Section):
    exact: ExpectedCalls | None = None
    """These calls in this order, and no others."""
    in_order: ExpectedCalls | None = None
    """These calls in this order, among any others."""
    any_order: ExpectedCalls | None = None
    """These calls in any order, among any others."""

    @model_validator(mode="before")
    @classmethod
    def _require_one_order(cls, data: Any) -> Any:
        if not isinstance(data, dict) or len(data) != 1 or None in data.values():
            raise ValueError("a trace is exactly one of `exact`, `in_order` and `any_order`, with a list of calls")
        return data

    @model_validator(mode="after")
    def _reject_empty_trace(self) -> Self:
        if self.exact is None and not self.calls:
            raise ValueError("every run would match an empty list. For no calls at all, write `exact: []`")
        return self

    @property
    def order(self) -> Order:
        return "in_order" if self.in_order else "any_order" if self.any_order else "exact"

    @property
    def calls(self) -> list[ExpectedCall]:
        return self.exact or self.in_order or self.any_order or []


class OutputChecks(Section):
    contains: Substrings = Field(default_factory=list)
    """Texts that must all appear, in any letter case."""
    excludes: Substrings = Field(default_factory=list)
    """Texts that must not appear, in any letter case."""
    matches: Annotated[list[re.Pattern[str]], OneOrMany] = Field(default_factory=list)
    """Regular expressions that must all be found."""
    equals: Any = None
    """The output itself. Of an object, a subset."""
    json_schema: Annotated[dict[str, Any], AfterValidator(_validate_json_schema)] | None = None
    """A JSON Schema that the output must fit."""

    @model_validator(mode="before")
    @classmethod
    def _require_mapping(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("say how to check it, such as `{contains: some text}` or `{equals: the whole text}`")
        return data


class Check(Section):
    python: str
    """`module:function`. It gets the result, the fixture's state and the arguments, and asserts."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""


class Approval(Section):
    type: Annotated[Literal["approve", "edit", "reject", "respond"], AnyCase]
    """The decision."""
    tool: str | None = None
    """The tool that the request must be about. Default: any."""
    arguments: dict[str, Any] | None = None
    """With `edit`: the arguments to change."""
    message: str | None = None
    """With `reject`: what the model is told. With `respond`: the answer to a tool's question."""

    @model_validator(mode="after")
    def _validate_decision_fields(self) -> Self:
        if (self.type == "edit") != (self.arguments is not None):
            raise ValueError("`type: edit` and `arguments` go together")
        if self.type == "respond" and self.message is None:
            raise ValueError("`type: respond` requires the answer in `message`")
        return self


class Budget(Section):
    max_steps: PositiveInt | None = None
    """Replies of the agent's model."""
    max_tokens: PositiveInt | None = None
    """Input and output tokens together."""
    max_cost_usd: PositiveFloat | None = None
    """Dollars spent on models."""


class CaseRun(Section):
    """One run, and what is expected of it."""

    input: Any = None
    """The run's input."""
    variables: dict[str, Any] = Field(default_factory=dict)
    """What the agent's templates refer to."""
    user: str | None = None
    """Who the run is for."""
    approvals: Annotated[list[Annotated[Approval, _allow_shorthand("type")]], OneOrMany] = Field(default_factory=list)
    """The answer to each request for approval, in order."""
    traces: Annotated[list[Trace], OneOrMany] = Field(default_factory=list)
    """The calls must match one of these."""
    forbidden: Annotated[list[Annotated[ForbiddenCall, _allow_shorthand("tool")]], OneOrMany] = Field(
        default_factory=list
    )
    """Calls that must not be made."""
    halted: Annotated[Halted | None, AnyCase] = None
    """The stop reason. Default: the run is complete."""
    output: OutputChecks = Field(default_factory=OutputChecks)
    """Checks on the output."""
    checks: Annotated[list[Annotated[Check, _allow_shorthand("python")]], OneOrMany] = Field(default_factory=list)
    """Checks in Python, made once the run has ended."""


class Case(CaseRun):
    name: Annotated[str, AfterValidator(_validate_case_name)]
    """Names the case in reports, and its recording."""
    earlier: Annotated[list[CaseRun], OneOrMany] = Field(default_factory=list)
    """Runs that come first, with the same memory and fixture."""
    writes: Writes | None = None
    """Default: the file's."""
    budget: Budget = Field(default_factory=Budget)
    """Limits that replace the file's."""

    @property
    def runs(self) -> list[CaseRun]:
        return [*self.earlier, self]


class CasesFile(Section):
    agent: str | None = None
    """The agent file."""
    fixture: str | None = None
    """`module:function`. It yields a fresh `Fixture` for each case."""
    writes: Writes = "dry"
    """With `dry`, a call that is not a read is recorded and not made."""
    budget: Budget = Field(default_factory=Budget)
    """What one case may use, over all of its runs. A case that uses more fails."""
    cases: list[Case] = Field(min_length=1)
    """The cases."""

    @model_validator(mode="after")
    def _require_unique_names(self) -> Self:
        seen = set()
        for case in self.cases:
            if case.name.lower() in seen:  # On a case-insensitive file system their recordings would collide.
                raise create_key_error("cases", f'two cases are named "{case.name}". Rename one.')
            seen.add(case.name.lower())
        return self


@dataclass(frozen=True)
class Suite:
    """A parsed and validated cases file."""

    source: Source
    file: CasesFile
    functions: dict[str, Any]
    """The fixture and check functions, keyed by `module:function`."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        source = Source.from_path(path)
        assert source.file
        data = read_document(source.file, max_bytes=MAX_CASES_FILE_BYTES, file_kind="cases file", unique_keys=True)
        if not isinstance(data, dict):
            raise source.create_error((), "a cases file is a mapping with an `agent` and a list of `cases`.")
        file = source.parse(CasesFile, data)
        key_paths: dict[str, tuple[str | int, ...]] = {file.fixture: ("fixture",)} if file.fixture else {}
        for index, case in enumerate(file.cases):
            for check in (check for run in case.runs for check in run.checks):
                key_paths.setdefault(check.python, ("cases", index, "checks"))
        functions = {}
        for reference, key_path in key_paths.items():
            with source.locate_errors(*key_path):
                functions[reference] = import_object(reference, source.root)
            if not callable(functions[reference]):
                raise source.create_error(key_path, f'"{reference}" is not a function.')
        return cls(source, file, functions)


@dataclass(frozen=True)
class Fixture:
    env: Mapping[str, str] = field(default_factory=dict)
    """Values for `${NAME}` in the agent's files, for this case alone."""
    state: Any = None
    """Passed to the checks, so that they can inspect the run's side effects."""


@contextmanager
def open_fixture(suite: Suite) -> Iterator[Fixture]:
    reference = suite.file.fixture
    if reference is None:
        yield Fixture()
        return
    function = suite.functions[reference]
    # No exception is thrown into the fixture, so its teardown always runs, as in pytest.
    with closing(ExitStack()) as stack:
        try:
            value = contextmanager(function)() if inspect.isgeneratorfunction(function) else function()
            fixture = stack.enter_context(value) if isinstance(value, AbstractContextManager) else value
        except Exception as error:
            message = f"{reference} raised {type(error).__name__}: {error}"
            raise suite.source.create_error(("fixture",), message) from error
        if not isinstance(fixture, Fixture):
            message = f"{reference} must yield a loopwright.evals.Fixture, not {type(fixture).__name__}."
            raise suite.source.create_error(("fixture",), message)
        yield Fixture({name: str(value) for name, value in fixture.env.items()}, fixture.state)
