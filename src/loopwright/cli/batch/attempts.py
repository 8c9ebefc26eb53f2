"""Starts, resumes or retries the run of one row, without repeating a write."""

import re
from typing import Any

from loopwright.agent import Agent
from loopwright.cli.batch.results import Row, RowResult
from loopwright.cli.batch.rows import Variables
from loopwright.core.errors import AgentError, ConfigError, StorageError
from loopwright.core.result import FAILURES
from loopwright.storage import RunRecord, Storage

ERROR = "error"
"""The `halted` of a row whose run raised, such as for a variable that the row lacks."""


class RowRunner:
    def __init__(self, agent: Agent, storage: Storage, options: dict[str, Any], dependencies: dict[str, Any]) -> None:
        """`options` are keywords of `arun`, and `dependencies` of both `arun` and `aresume`."""
        self._agent = agent
        self._storage = storage
        self._options = options
        self._dependencies = dependencies

    async def run_row(self, row: Row) -> RowResult:
        """Raises only StorageError, after which no other row could run either."""
        run_id, record = await self._storage.run(self._find_last_attempt, row)
        if record is None and row.result and (row.result.get("toolCalls") or row.result.get("pending")):
            # Its run was pruned, or is in another storage, and with it the ledger of its writes.
            problem = "Not retried: its run is not in the storage, and may have made a write."
            return row.result | {"error": problem}
        has_failed = record is not None and record.status == "finished" and record.halted in FAILURES
        if has_failed and not await self._storage.run(self._has_claims, run_id):
            return await self._execute_run(row, _get_next_attempt_id(run_id), is_resume=False)
        result = await self._execute_run(row, run_id, is_resume=has_failed)
        if has_failed and result["halted"] == "invalid_output":
            result["error"] += " Not retried: a new run could repeat its writes."
        return result

    async def _execute_run(self, row: Row, run_id: str, *, is_resume: bool) -> RowResult:
        try:
            if is_resume:
                return (await self._agent.aresume(run_id, **self._dependencies)).to_dict()
            variables = _nest_variables(row.variables)
            run_input, options = variables.pop("input", None), self._options | self._dependencies
            return (await self._agent.arun(run_input, variables=variables, run_id=run_id, **options)).to_dict()
        except Exception as error:
            if isinstance(error, AgentError) and error.result:
                return error.result.to_dict() | {"error": str(error)}
            if isinstance(error, StorageError):
                raise
            return {"output": None, "halted": ERROR, "runId": run_id, "error": f"{type(error).__name__}: {error}"}

    def _find_last_attempt(self, row: Row) -> tuple[str, RunRecord | None]:
        run_id = row.result["runId"] if row.result else row.id
        record = self._storage.runs.get(run_id)
        while later := self._storage.runs.get(_get_next_attempt_id(run_id)):
            run_id, record = later.id, later
        return run_id, record

    def _has_claims(self, run_id: str) -> bool:
        children = self._storage.runs.list_children(run_id)
        return bool(self._storage.ledger.list_claims(run_id)) or any(self._has_claims(child.id) for child in children)


def _nest_variables(columns: Variables) -> Variables:
    """The column `player.id` sets what `{{player.id}}` refers to."""
    variables: Variables = {}
    for name, value in columns.items():
        *parents, key = name.split(".") if re.fullmatch(r"[\w-]+(\.[\w-]+)+", name) else [name]
        if any(".".join(parents[:count]) in columns for count in range(1, len(parents) + 1)):
            raise ConfigError(f'The column "{name}" is a field of another column. Rename one of them.')
        container = variables
        for parent in parents:
            container = container.setdefault(parent, {})
        container[key] = value
    return variables


def _get_next_attempt_id(run_id: str) -> str:
    row_id, _, attempt = run_id.partition(".")
    return f"{row_id}.{int(attempt or 1) + 1}"
