"""Streams the rows of a CSV or JSON Lines file."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.runtime.context import MAX_INPUT_BYTES
from loopwright.utils.documents import MAX_NESTING
from loopwright.utils.json_schema import is_too_deep
from loopwright.utils.json_values import from_json

Variables = dict[str, Any]

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
DELIMITERS = ",;\t|"


def iter_rows(path: Path) -> Iterator[Variables]:
    """Yield each row that is not blank. Raises ConfigError, which names the line."""
    if path.suffix.lower() in CSV_SUFFIXES:
        return _iter_csv_rows(path)
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        return _iter_json_rows(path)
    raise ConfigError(f"{path}: a rows file's name ends in one of {', '.join(CSV_SUFFIXES + JSON_LINES_SUFFIXES)}.")


def _iter_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
            for line_number, line in enumerate(iter(lambda: text.readline(MAX_INPUT_BYTES + 1), ""), 1):
                if len(line) > MAX_INPUT_BYTES:
                    raise ConfigError(f"{path}:{line_number}: the line is longer than the limit of 5 MB.")
                yield line
    except UnicodeError:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the rows file: {error.strerror}.") from None


def _iter_json_rows(path: Path) -> Iterator[Variables]:
    for line_number, line in enumerate(_iter_lines(path), 1):
        if not line.strip():
            continue
        usage = f'{path}:{line_number}: each line must be one JSON object, like {{"id": "007"}}'
        try:
            row = from_json(line)
        except ValueError as error:
            raise ConfigError(f"{usage}: {getattr(error, 'msg', error)}.") from None
        if not isinstance(row, dict):
            raise ConfigError(f"{usage}.")
        if is_too_deep(row):
            raise ConfigError(f"{path}:{line_number}: nesting exceeds the limit of {MAX_NESTING} levels.")
        yield row


def _iter_csv_rows(path: Path) -> Iterator[Variables]:
    records = _iter_csv_records(path)
    header_line_number, header = next(records, (0, []))
    if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ConfigError(f'{path}:{header_line_number}: the header has two columns named "{duplicates[0]}".')
    column_count = max((index for index, name in enumerate(header, 1) if name), default=0)
    for line_number, cells in records:
        location, header_location = f"{path}:{line_number}", f"the header on line {header_line_number}"
        if len(cells) < column_count:
            raise ConfigError(f"{location}: the row has {len(cells)} of the {column_count} cells of {header_location}.")
        if cells == header:
            raise ConfigError(f"{location}: the row repeats {header_location}. Remove it.")
        for index, cell in enumerate(cells):
            if cell and not (index < column_count and header[index]):
                raise ConfigError(
                    f"{location}: column {index + 1} has a value, but no name in {header_location}. "
                    "Remove any title above the header, and quote a value that holds the delimiter."
                )
        yield {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _iter_csv_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each record that is not blank."""
    csv.field_size_limit(MAX_INPUT_BYTES)
    lines = _iter_lines(path)
    offset, header = next(((index, line) for index, line in enumerate(lines) if _may_be_header(line)), (0, ""))
    # Only the header decides: with `csv.Sniffer`, a new row could change how finished rows are read.
    delimiter = max(DELIMITERS, key="".join(header.split('"')[::2]).count)
    reader = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield offset + reader.line_num, cells
    except csv.Error as error:
        raise ConfigError(f"{path}:{offset + reader.line_num}: this is not valid CSV: {error}.") from None


def _may_be_header(line: str) -> bool:
    """Excel's `sep=;` line is not one."""
    return line.strip(f'{DELIMITERS}" \n') not in ("", "sep=")
