"""A batch's rows and their latest results, indexed on disk so that memory does not grow with their number."""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from loopwright.cli.batch.rows import Variables
from loopwright.core.errors import ConfigError
from loopwright.runtime.context import compute_hash
from loopwright.utils.json_values import from_json, to_json

RowResult = dict[str, Any]
"""`Result.to_dict()`, with an `error` if the run failed."""

_LINE_PREFIX = b'{"row":'
_SCHEMA = """
CREATE TABLE rows (number INTEGER PRIMARY KEY, id TEXT, variables TEXT);
CREATE TABLE occurrences (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TABLE results (row_id TEXT PRIMARY KEY, result TEXT);
CREATE TABLE column_sets (digest TEXT, source TEXT, PRIMARY KEY (digest, source)) WITHOUT ROWID;
"""


class Row(NamedTuple):
    number: int
    id: str
    """The id of its first run. A later attempt's is `ID.2`, and so on."""
    variables: Variables
    result: RowResult | None


class ResultFile:
    """Results are appended as they arrive, and `rewrite` leaves one line for each row, in the order of the rows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # An empty name gives a temporary file. The event loop's thread and the main thread use it in turn.
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.executescript(_SCHEMA)
        self.row_count = 0

    def close(self) -> None:
        self._index.close()

    def load_rows(self, rows: Iterable[Variables], batch_key: object) -> None:
        """A row's id depends on its content and not its position. Identical rows are numbered, so each one runs."""
        for variables in rows:
            digest = compute_hash([batch_key, variables])
            upsert = "INSERT INTO occurrences VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
            [[occurrence]] = self._index.execute(upsert, [digest])
            row_id = compute_hash([digest, occurrence])
            self._index.execute("INSERT INTO rows VALUES (NULL, ?, ?)", [row_id, to_json(variables)])
            self._add_column_set(variables, "rows")
            self.row_count += 1

    def load_results(self) -> None:
        """Read what earlier commands wrote. Refuse a file that `rewrite` must not replace."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                is_truncated = not line.endswith(b"\n") and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])
                try:
                    result = from_json(line.decode("utf-8-sig"))
                    variables, _, _ = result.pop("variables"), result.pop("row"), result["halted"]
                    self._store_result(result)
                    self._add_column_set(variables, "results")
                except (ValueError, LookupError, TypeError, AttributeError):
                    if line.strip() and not is_truncated:
                        problem = f"{self._path}:{line_number}: this is not a batch's result"
                        raise ConfigError(f"{problem}, so the file is not replaced. Give another --output.") from None
        counts = "SELECT count(DISTINCT source), count(*) - count(DISTINCT digest) FROM column_sets"
        if self._index.execute(counts).fetchone() == (2, 0):
            raise ConfigError(
                f"{self._path} has results for other columns, so every row would run again and repeat its writes. "
                "Restore the columns, or give another --output to start a new batch."
            )

    def iter_rows(self) -> Iterator[Row]:
        query = "SELECT number, id, variables, result FROM rows LEFT JOIN results ON row_id = id ORDER BY number"
        for number, row_id, variables, result in self._index.execute(query):
            yield Row(number, row_id, from_json(variables), result and from_json(result))

    def append_result(self, row: Row, result: RowResult) -> None:
        self._store_result(result)
        with self._path.open("ab") as file:
            file.write(_format_line(row, result))

    def rewrite(self) -> None:
        temporary_path = self._path.with_name(f".{self._path.name}.tmp")
        self._path.touch()
        with temporary_path.open("wb") as file:
            shutil.copymode(self._path, temporary_path)
            file.writelines(_format_line(row, row.result) for row in self.iter_rows() if row.result)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self._path)

    def _store_result(self, result: RowResult) -> None:
        row_id = result["runId"].partition(".")[0]
        self._index.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", [row_id, to_json(result)])

    def _add_column_set(self, variables: Variables, source: str) -> None:
        self._index.execute("INSERT OR IGNORE INTO column_sets VALUES (?, ?)", [to_json(sorted(variables)), source])


def _format_line(row: Row, result: RowResult) -> bytes:
    return to_json({"row": row.number, "variables": row.variables} | result).encode() + b"\n"
