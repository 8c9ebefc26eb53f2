import multiprocessing
import os
import random
import shutil
import socket
import sqlite3
import stat
import sys
import threading
import time
from contextlib import closing

import pytest

from loopwright.core.errors import ConfigError, StorageError
from loopwright.storage import RunRecord, open_storage, schema
from loopwright.storage.sqlite import MAINTENANCE_LOCK

fork = multiprocessing.get_context("fork")


def start_run(storage, run_id, **fields):
    storage.runs.start(RunRecord(run_id, "risk", run_id, **fields))


def create_migration(*statements):
    return lambda database, saver: [database.query(sql) for sql in statements]


@pytest.fixture
def sqlite(project):
    storage = open_storage("sqlite:///data/state.db", project)
    yield storage
    storage.close()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "state.db",
        "sqlite://state.db",
        "sqlite:///:memory:",
        "sqlite:///state.db?mode=ro",
        "mysql://me:hunter2@127.0.0.1/db",
        pytest.param("postgresql://me:hunter2%zz@127.0.0.1/db", marks=pytest.mark.integration),
        pytest.param("postgresql://me:a@hunter2@127.0.0.1/db", marks=pytest.mark.integration),
        pytest.param("postgresql://me:hunter2/a@127.0.0.1/db", marks=pytest.mark.integration),
    ],
)
def test_invalid_url_is_rejected_without_showing_its_password(url, project):
    with pytest.raises(ConfigError, match=r"^storage: ") as error:
        open_storage(url, project)
    assert "hunter2" not in str(error.value)


def test_postgresql_without_its_extra_says_what_to_install(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "loopwright.storage.postgres", raising=False)
    with pytest.raises(ConfigError, match=r"loopwright\[postgres\]"):
        open_storage("postgresql://127.0.0.1/db", project)


def test_nothing_is_created_before_first_use_and_then_only_the_owner_can_read_it(sqlite, project):
    directory = project / "data"
    assert open_storage(f"sqlite:///{directory}/state.db", project.parent) is sqlite
    assert not directory.exists()
    start_run(sqlite, "run")
    assert (directory / ".gitignore").read_text() == "*\n"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.glob("state.db*"))] == [0o700] + [
        0o600
    ] * 3
    sqlite.close()
    assert {path.name for path in directory.iterdir()} == {".gitignore", "state.db"}


def test_existing_directory_gets_no_gitignore(project):
    start_run(open_storage("sqlite:///state #1 100%.db", project), "run")
    assert (project / "state #1 100%.db").exists()
    assert not (project / ".gitignore").exists()


@pytest.mark.parametrize("remove", [lambda path: shutil.rmtree(path.parent), lambda path: path.unlink()])
def test_database_deleted_while_open_is_recreated(sqlite, project, remove):
    start_run(sqlite, "old")
    remove(project / "data/state.db")
    start_run(sqlite, "new")
    sqlite.close()
    assert sqlite.runs.find_ids_by_prefix("") == ["new"]


def test_newer_format_with_an_uncheckpointed_wal_is_not_modified(sqlite, project):
    start_run(sqlite, "run")

    def upgrade_and_crash():
        connection = sqlite3.connect(project / "data/state.db", isolation_level=None)
        connection.execute("UPDATE loopwright_format SET version = 99")
        os._exit(0)

    newer = fork.Process(target=upgrade_and_crash)
    newer.start()
    newer.join()
    files = [project / "data/state.db", project / "data/state.db-wal"]
    before = [path.read_bytes() for path in files]
    with pytest.raises(StorageError, match="format 99"):
        sqlite.runs.get("run")
    assert [path.read_bytes() for path in files] == before


def test_an_older_format_is_migrated_and_then_refused_by_older_code(storage, monkeypatch):
    start_run(storage, "run")
    storage.close()
    with monkeypatch.context() as newer:
        newer.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, create_migration("UPDATE runs SET tokens = 7")])
        assert storage.runs.get("run").tokens == 7
        storage.close()
    with pytest.raises(StorageError, match="Upgrade Loopwright"):
        storage.runs.get("run")


def test_a_migration_that_fails_changes_nothing(storage, monkeypatch):
    start_run(storage, "run")
    storage.close()
    with monkeypatch.context() as newer:
        newer.setattr(
            schema, "MIGRATIONS", [*schema.MIGRATIONS, create_migration("DELETE FROM runs", "DROP TABLE missing")]
        )
        with pytest.raises(StorageError):
            storage.runs.get("run")
    assert storage.runs.get("run")


def test_writes_of_a_forked_child_survive_the_parents_close(storage):
    start_run(storage, "parent")
    opened, closed = fork.Event(), fork.Event()

    def write_runs():
        start_run(storage, "before")
        opened.set()
        closed.wait()
        start_run(storage, "after")

    child = fork.Process(target=write_runs)
    child.start()
    opened.wait(30)
    assert storage.runs.get("before")
    storage.close()
    closed.set()
    child.join()
    assert storage.runs.find_ids_by_prefix("") == ["after", "before", "parent"]


def test_pruning_shrinks_the_file(sqlite, project):
    for number in range(50):
        start_run(
            sqlite, str(number), status="finished", request={"input": random.Random(number).randbytes(20_000).hex()}
        )
    assert sqlite.prune(0) == 50
    assert sum(path.stat().st_size for path in (project / "data").iterdir()) < 200_000


def test_forget_raises_if_a_reader_keeps_the_old_text_on_disk(sqlite, project):
    start_run(sqlite, "run", memory_key="42", request={"input": "a secret"})
    with closing(sqlite3.connect(project / "data/state.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")
        with pytest.raises(StorageError, match="a reader"):
            sqlite.forget([("risk", "42")])
    sqlite.forget([("risk", "42")])
    assert not any(b"a secret" in path.read_bytes() for path in (project / "data").iterdir())


async def test_run_waits_for_a_long_vacuum(sqlite, project):
    start_run(sqlite, "first")
    is_locked = threading.Event()

    def simulate_vacuum():
        lock = sqlite.locks.acquire(MAINTENANCE_LOCK)
        with closing(sqlite3.connect(project / "data/state.db")) as connection:
            connection.execute("BEGIN IMMEDIATE")
            is_locked.set()
            time.sleep(2.6)
        lock.release()

    threading.Thread(target=simulate_vacuum).start()
    is_locked.wait()
    await sqlite.run(start_run, sqlite, "second")
    assert sqlite.runs.get("second")


@pytest.mark.integration
def test_server_restart_loses_no_write_and_no_lock(postgres_server, postgres_url, project):
    storage = open_storage(postgres_url, project)
    start_run(storage, "before")
    lock = storage.locks.acquire("run")
    postgres_server.stop()
    with pytest.raises(StorageError, match="refused"):
        storage.runs.get("before")
    postgres_server.start()
    assert storage.runs.get("before")
    postgres_server.stop()
    postgres_server.start()
    start_run(storage, "after")
    assert storage.runs.find_ids_by_prefix("") == ["after", "before"]
    assert open_storage(f"{postgres_url}?application_name=another", project).locks.is_held("run")
    lock.release()


@pytest.mark.integration
def test_a_refused_password_is_not_shown(postgres_server, project):
    storage = open_storage(f"postgresql://tester:hunter%402@127.0.0.1:{postgres_server.port}/postgres", project)
    with pytest.raises(StorageError, match="authentication failed") as error:
        storage.runs.get("run")
    assert storage.password == "hunter@2"
    assert "hunter" not in str(error.value)


@pytest.mark.integration
async def test_a_server_that_never_answers_times_out(project):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        storage = open_storage(f"postgresql://me@127.0.0.1:{silent_server.getsockname()[1]}/db", project)
        with pytest.raises(StorageError, match="timed out"):
            await storage.run(storage.runs.get, "run", timeout=0.3)
        storage.close()
