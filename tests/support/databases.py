"""Real databases for tests.

`storage_url` runs a test on SQLite and, marked integration, on PostgreSQL. `postgres_url` is the latter alone. Each
test gets an empty database. The server is started on loopback, once, from Debian's or conda-forge's binaries.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

PASSWORD = "throw-away-Pa55"


def _find_bin_directory():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.fail("PostgreSQL is not installed. Install Debian's or conda-forge's `postgresql`.")
    return Path(initdb).resolve().parent


class PostgresServer:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        (self.directory / "password").write_text(PASSWORD)
        if self.user:
            for path in self.directory, self.directory / "password":
                shutil.chown(path, self.user)
        self._run_program(
            "initdb", "-U", "tester", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"
        )

    def _run_program(self, program, *arguments):
        command = [_find_bin_directory() / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self._run_program("pg_ctl", "start", "-l", "log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "-m", "fast")

    def url(self, database):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, sql):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(sql)


@pytest.fixture(scope="session")
def postgres_server():
    # Not under pytest's own directory, which another user cannot enter.
    with tempfile.TemporaryDirectory(prefix="loopwright-postgres-") as directory:
        server = PostgresServer(directory)
        server.start()
        yield server
        server.stop()


@pytest.fixture
def postgres_url(postgres_server):
    name = f"test_{uuid.uuid4().hex}"
    postgres_server.execute(f"CREATE DATABASE {name}")
    yield postgres_server.url(name)
    postgres_server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.integration)])
def storage_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / '.loopwright' / 'state.db'}"
    return request.getfixturevalue("postgres_url")
