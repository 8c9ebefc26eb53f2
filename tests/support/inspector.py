"""A project with one agent on the demo's back office, and helpers that call its Inspector as a browser does."""

import re
import shutil
import time
from html import unescape

from loopwright import Agent
from loopwright.demo.service import OPENAPI_FILE
from support.provider import KEY

TOKEN = "a-token-for-tests"
AGENT_PATH = "config/risk.yaml"
AGENT_YAML = """\
# Reviews players.
name: risk
instructions: Review the player.   # Keep it short.
base_url: ${PROVIDER_URL}
api_key: ${PROVIDER_KEY}

connections:
  backoffice:
    openapi: backoffice.yaml
    base_url: "${BACKOFFICE_URL}"
    auth: {type: bearer, token: "${BACKOFFICE_TOKEN}"}

tools:
  # Look-ups
  - backoffice.getKyc   # Identity
  - use: backoffice.flagPlayer
    timeout: 20

# A person sees every write.
policy:
  rules:
    - {side_effect: write, action: require_approval}
"""
QUESTION_TOOL = """
from langgraph.types import interrupt

def ask_country() -> str:
    return f"Country: {interrupt('Which country?')}"
"""


def create_project(root, provider, service, monkeypatch):
    """Create the project in `root` and return its agent file."""
    (root / "config").mkdir()
    (root / "pyproject.toml").touch()
    shutil.copy(OPENAPI_FILE, root / "config")
    (root / AGENT_PATH).write_text(AGENT_YAML)
    monkeypatch.setenv("PROVIDER_URL", provider.url)
    monkeypatch.setenv("PROVIDER_KEY", KEY)
    monkeypatch.setenv("BACKOFFICE_URL", service.url)
    monkeypatch.setenv("BACKOFFICE_TOKEN", service.token)
    return root / AGENT_PATH


def add_question_tool(file):
    """Add a tool that calls `interrupt()` to the agent in `file`, and return `file`."""
    (file.parents[1] / "questions.py").write_text(QUESTION_TOOL)
    file.write_text(AGENT_YAML.replace("tools:\n", "tools:\n  - {python: questions:ask_country, side_effect: read}\n"))
    return file


def run_agent(file, input="Go", **options):
    with Agent.from_file(file) as agent:
        return agent.run(input, **options)


def sign_in(client, link=f"/?token={TOKEN}"):
    client.headers["X-Inspector-Key"] = re.search(r'data-key="(\w+)"', client.get(link).text)[1]
    return client


def get_page_text(response):
    """Return the page's visible text, with whitespace collapsed."""
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def wait_for_page(client, url, text):
    deadline = time.monotonic() + 30
    while text not in (page_text := get_page_text(client.get(url))):
        assert time.monotonic() < deadline, page_text
        time.sleep(0.05)
    return page_text


def submit_decision(client, paused, type, base="", **fields):
    """Submit a decision on a run's only request. `fields` holds `message`, `answer`, or edits as `_0=...`."""
    id = paused["pending"][0]["id"]
    form = {"request": id, f"{id}|type": type} | {f"{id}|{name.lstrip('_')}": text for name, text in fields.items()}
    return client.post(f"{base}/run/decide", params={"id": paused["runId"]}, data=form)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()
