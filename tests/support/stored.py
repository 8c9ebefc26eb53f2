"""The raw content of the default database, for tests that something was never stored."""

import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path


def dump_database():
    """Return the bytes of its files, deleted rows included, and the decompressed content of each zlib stream."""
    files = [path.read_bytes() for path in Path(".loopwright").glob("state.db*") if "locks" not in path.name]
    with closing(sqlite3.connect(".loopwright/state.db")) as database:  # A long value spans several pages of the file.
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        rows = [row for table in tables for row in database.execute(f"SELECT * FROM {table}")]
    parts = [*files, *(value for row in rows for value in row if isinstance(value, bytes))]
    for part in list(parts):
        for suffix in part.split(b"x\x01")[1:]:
            with suppress(zlib.error):
                parts.append(zlib.decompressobj().decompress(b"x\x01" + suffix))
    return b"\n".join(parts).decode("latin-1")
