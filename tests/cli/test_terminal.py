import socket
from pathlib import Path

import pytest

from support.command_line import Terminal, wait_until
from support.provider import call

CTRL_C, CTRL_D, CTRL_U = "\x03", "\x04", "\x15"


def test_prompt_approves_edits_rejects_and_defers(cli, shop, provider, refunds):
    provider.script(*(call("refund", id=id, amount=80) for id in ("A", "B\u200b", "C", "D")))
    with Terminal("run", shop()) as terminal:
        terminal.expect("[l]ater? ").send_keys("\n")
        terminal.expect("[l]ater? ").send_keys("a\n")
        terminal.expect('id: "B\\u200b"').expect("[l]ater? ").send_keys("e\n")
        terminal.expect('"amount": 80}').send_keys(CTRL_U + "oops\n")
        terminal.expect("must be a JSON object").expect("[l]ater? ").send_keys("e\n")
        terminal.expect('"amount": 80}').send_keys(CTRL_U + '{"amuont": 1}\n')
        terminal.expect("still open").expect("[l]ater? ").send_keys("e\n")
        terminal.expect('"amount": 80}').send_keys(CTRL_U + '{"id": "B", "amount": 5}\n')
        terminal.expect("[l]ater? ").send_keys("R\n")
        terminal.expect("(optional): ").send_keys("Not that one.\n")
        terminal.expect("[l]ater? ").send_keys("l\n")
        assert terminal.expect("loopwright resume").wait_for_exit() == 4
    assert refunds() == [["A", 80], ["B", 5]]
    assert "Not that one." in provider.requests[-1]["messages"][-1]["content"]
    assert cli("runs", "--json").json[0]["pending"][0]["args"]["id"] == "D"


def test_ctrl_c_cancels_run(cli, shop, provider):
    provider.script(call("ship", id="A1"))
    with Terminal("run", shop()) as terminal:
        wait_until(Path("shipping").exists)
        terminal.send_keys(CTRL_C)
        assert terminal.expect("Halted (cancelled)").expect("may or may not have taken effect").wait_for_exit() == 130
        assert "Traceback" not in terminal.text
    assert cli("runs", "--json").json[0]["halted"] == "cancelled"


def test_ctrl_c_during_model_download_cancels_run(cli, shop, monkeypatch):
    pytest.importorskip("huggingface_hub")
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unresponsive_hub.getsockname()[1]}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        with Terminal("run", shop(), "--provider", "local") as terminal, unresponsive_hub.accept()[0]:
            terminal.send_keys(CTRL_C)
            assert terminal.wait_for_exit() == 130
    assert cli("runs", "--json").json[0]["halted"] == "cancelled"


def test_chat_prompts_for_approval_and_continues_after_ctrl_c(shop, provider, refunds):
    provider.script(call("refund", id="A1", amount=80), "Paid back.", call("ship", id="A1"), "Still here.")
    with Terminal("chat", shop(storage=None)) as terminal:
        terminal.expect("> ").send_keys("Refund it\n")
        terminal.expect("[l]ater? ").send_keys("a\n")
        terminal.expect("Complete").expect("> ").send_keys("Ship it\n")
        wait_until(Path("shipping").exists)
        terminal.send_keys(CTRL_C)
        terminal.expect("cancelled").expect("\n> ").send_keys("Hello?\n")
        terminal.expect("Complete").expect("Still here.").expect("> ").send_keys(CTRL_D)
        assert terminal.wait_for_exit() == 0
    assert refunds() == [["A1", 80]]
    assert "Paid back." in str(provider.requests[-1]["messages"])
    assert not Path(".loopwright").exists()
