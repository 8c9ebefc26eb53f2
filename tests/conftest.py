import os
import signal

import pytest

# No test may reach a real provider or send telemetry.
for name in [name for name in os.environ if name.endswith("_API_KEY") or name.startswith("LOOPWRIGHT_STORAGE")]:
    del os.environ[name]
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    LANGGRAPH_CLI_NO_ANALYTICS="1",
    LANGGRAPH_NO_VERSION_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
)

# A background job starts with SIGINT ignored, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["support.databases", "support.provider"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Run each test in an empty directory, which isolates its default storage and caches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path
