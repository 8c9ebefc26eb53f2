import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from storage.format_1.write_fixtures import STORAGE_DUMP

from loopwright.storage import open_storage


@pytest.fixture
def storage(storage_url, project):
    storage = open_storage(storage_url, project)
    yield storage
    storage.close()


@pytest.fixture
def lock_database(storage_url):
    """A context manager in which another client holds a lock that blocks all writes."""

    @contextmanager
    def hold_lock():
        if storage_url.startswith("sqlite"):
            with closing(
                sqlite3.connect(storage_url.removeprefix("sqlite:///"), check_same_thread=False)
            ) as connection:
                connection.execute("BEGIN EXCLUSIVE")
                yield
        else:
            import psycopg

            with psycopg.connect(storage_url) as connection:
                connection.execute("LOCK loopwright.runs, loopwright.checkpoints, loopwright.claims IN EXCLUSIVE MODE")
                yield

    return hold_lock


@pytest.fixture
def format_1_url(storage_url):
    """The URL of a database that holds format_1/storage.sql."""
    is_sqlite = storage_url.startswith("sqlite")
    path = Path(storage_url.removeprefix("sqlite:///") if is_sqlite else "dump.db")
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(STORAGE_DUMP.read_text())
        if not is_sqlite:
            copy_to_postgres(connection, storage_url)
    return storage_url


def copy_to_postgres(source, url):
    """Format 1 has the same tables and bytes in both databases, apart from the collation of text."""
    import psycopg

    with psycopg.connect(url) as target:
        target.execute("CREATE SCHEMA loopwright; SET search_path = loopwright")
        for kind, name, sql in source.execute("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"):
            target.execute(sql.replace(" TEXT", ' TEXT COLLATE "C"'))
            if kind == "table":
                with target.cursor().copy(f"COPY {name} FROM STDIN") as copy:
                    for row in source.execute(f"SELECT * FROM {name}"):
                        copy.write_row(row)
