PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
# Gitea runs as another user, so this must be a directory that other users can read.
PROGRAMS ?= /tmp/loopwright-programs-$(shell id -u)

export LANGGRAPH_CLI_NO_ANALYTICS := 1
export LANGGRAPH_NO_VERSION_CHECK := true
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-integration test-install lint bench docs constraints

demo: .venv/with-local
	$(BIN)/loopwright demo

# Each file runs in one worker, so the servers of its module-scoped fixtures start once.
test: .venv/with-dev
	$(BIN)/pytest --numprocesses auto --dist loadfile

# Also needs micromamba, Chromium, PostgreSQL and Redis: .ci/run shows how to get them.
test-integration: .venv/with-dev
	set -e; \
	GITEA=$$(scripts/install-gitea $(PROGRAMS)); \
	MCP_SERVER_GIT=$$(scripts/install-mcp-server-git $(PROGRAMS)); \
	AEGRA=$$(scripts/install-aegra $(PROGRAMS)); \
	PYRIGHT_DIRECTORY=$$(scripts/install-pyright $(PROGRAMS)); \
	export GITEA MCP_SERVER_GIT AEGRA PYRIGHT_DIRECTORY; \
	$(BIN)/pytest -m integration --ignore tests/integration/test_installing.py

# Installs the wheel into clean environments, as a user would.
test-install: .venv/with-dev
	$(BIN)/pytest -m integration tests/integration/test_installing.py

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench BENCH_ARGS="-c agno loopwright loopwright_graph -n 3"
bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(BENCH_ARGS)

docs: .venv/with-dev
	$(BIN)/python scripts/write_reference.py

# Needs uv.
constraints:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--no-emit-package loopwright --output-file constraints.txt pyproject.toml

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv ..."
	@$(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[$*]"
	@touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --requirement benchmarks/requirements.txt --editable ".[server,mcp]"
	@touch $@
