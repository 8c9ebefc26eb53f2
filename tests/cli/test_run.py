import subprocess
import sys
from pathlib import Path

import pytest

from support.command_line import spawn_cli
from support.provider import KEY, Provider, call, dropped, error, raw_call


def get_sent_content(provider, role):
    return next(message["content"] for message in provider.requests[-1]["messages"] if message["role"] == role)


def test_output_goes_to_stdout_and_steps_to_stderr(cli, shop, provider):
    provider.script(call("get_order", id="A1"), "It came to 80.")
    result = cli("run", shop(), "How much?", "--user", "ann")
    assert (result.code, result.out) == (0, "It came to 80.\n")
    assert '→ get_order  Fetching the order · id="A1"' in result.err
    assert '"user":"ann"' in result.err
    assert "Complete  2 model calls · 1 tool call" in result.err


def test_withdrawn_text_is_not_printed(cli, shop, provider):
    provider.script(dropped("A false start that goes on for a while"), "The answer.")
    result = cli("run", shop())
    assert result.out == "The answer.\n"
    assert "false" not in result.err


def test_model_text_is_escaped_and_not_parsed_or_wrapped(cli, shop, provider):
    answer = "[bold]x[/oops] :smile: \x1b]52;c;evil\x07 \x9b2J\tend " + "word " * 100 + "end"
    provider.script(raw_call("get_order", '{"id": "[/red]\\u001b[2J\\n✓ Complete"}', content=answer), answer)
    result = cli("run", shop())
    assert result.out == answer.replace("\x1b", "\\u001b").replace("\x07", "\\u0007").replace("\x9b", "\\u009b") + "\n"
    assert not {"\x1b", "\x07", "\x9b"} & set(result.err)
    assert sum(line.startswith("✓ Complete") for line in result.err.splitlines()) == 1

    provider.script(answer)
    result = cli("run", shop(), "--json")
    assert result.json["output"] == answer
    assert "\x9b" not in result.out


def test_halt_exits_with_3_and_failure_with_1_and_both_print_result(cli, shop, provider):
    provider.script(call("get_order", id="1"), call("get_order", id="2"), "So far, 80.")
    halted = cli("run", shop(max_iterations=1), "--json")
    assert (halted.code, halted.json["halted"], halted.json["output"]) == (3, "max_iterations", "So far, 80.")

    provider.script(error(401, "Invalid API key"))
    failed = cli("run", shop(), "--json")
    assert (failed.code, failed.json["halted"]) == (1, "provider_error")
    assert "Invalid API key" in failed.err


def test_invalid_settings_exit_with_2_and_name_the_line(cli):
    Path("a.yaml").write_text("instructions: Hi\nmax_iteration: 3\n")
    result = cli("run", "a.yaml")
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith('Error: a.yaml:2: unknown key "max_iteration". Did you mean')
    assert cli("run", "absent.yaml").code == 2
    Path("a.yaml").write_text("instructions: Hi\n")
    assert 'unknown provider "grok". Did you mean "groq"' in cli("run", "a.yaml", "--provider", "grok").err


def test_variables_remain_strings_and_override_vars_file(cli, shop, provider):
    provider.script("Done.")
    Path("vars.yaml").write_bytes(b"\xef\xbb\xbfa:\r\n  zip: 01234\r\n  id: old\r\nlist: [x, y]\r\n")
    file = shop(instructions="{{a.id}} {{a.zip}} {{n}} {{long}} {{eq}} {{no}} {{list.1}}")
    assignments = ["a.id=007", "n=1e3", "long=123456789012345678901234567890", "eq=a=b", "no=False", "list[1]=1.10"]
    assert cli("run", file, "--vars", "vars.yaml", *(f"--var={assignment}" for assignment in assignments)).code == 0
    assert get_sent_content(provider, "system").startswith(
        "007 01234 1e3 123456789012345678901234567890 a=b False 1.10"
    )


def test_forced_variable_is_converted_to_parameter_type(cli, shop, provider):
    provider.script(call("refund", id="A1"), "Done.")
    file = shop(tools=[{"python": "shop_tools:refund", "restrictions": {"amount": {"force": "{{n}}"}}}])
    assert cli("run", file, "--var", "n=5", "--json").json["pending"][0]["args"]["amount"] == 5


@pytest.mark.parametrize("assignments", [["a"], ["=1"], ["a..b=1"], ["a=1", "a.b=2"]])
def test_malformed_variable_is_rejected(cli, shop, assignments):
    result = cli("run", shop(), *(f"--var={assignment}" for assignment in assignments))
    assert result.code == 2
    assert result.err.startswith("Error: --var")


def test_input_is_read_from_stdin_and_object_fields_fill_templates(cli, shop, provider):
    provider.script(lambda request: "Done.")
    cli("run", shop(), "-", stdin="\ufeffZwölf\nlines\n".encode())
    assert get_sent_content(provider, "user") == "Zwölf\nlines"
    cli("run", shop(input_field="Order {{order.id}}"), '{"order": {"id": "A1"}}')
    assert get_sent_content(provider, "user") == "Order A1"
    for invalid_input in (b"", b"\xff\xd8\xff\xe0 a photo", b"x" * 6_000_000):
        assert cli("run", shop(), "-", stdin=invalid_input).code == 2


def test_dry_run_prints_write_without_executing_it(cli, shop, provider, refunds):
    provider.script(call("refund", id="A1", amount=80), "Done.")
    result = cli("run", shop(), "--dry-run")
    assert (result.code, refunds()) == (0, [])
    assert 'id="A1" amount=80' in result.err
    assert "dry run, not made" in result.err


def test_repeating_a_run_id_repeats_no_work(cli, shop, provider):
    provider.script("Once.")
    assert [cli("run", shop(), "--run-id", "job-1").out for _ in range(2)] == ["Once.\n"] * 2


def test_subagent_steps_are_nested(cli, shop, provider):
    provider.script(call("clerk", input="Look"), call("get_order", id="A1"), "80.", "It is 80.")
    result = cli("run", shop("boss.yaml", tools=[{"agent": shop("clerk.yaml")}]))
    assert "\n  │   clerk → get_order" in result.err
    assert "\n  │ ✓ clerk: Complete" in result.err
    assert result.out == "It is 80.\n"


@pytest.mark.parametrize(
    ("setting", "shows_name"), [({"hide_step_details": True}, True), ({"show_steps_to_user": False}, False)]
)
def test_hidden_steps_are_not_printed(cli, shop, provider, setting, shows_name):
    provider.script(call("get_order", id="private"), "Done.")
    result = cli("run", shop(**setting))
    assert "private" not in result.err
    assert ("get_order" in result.err) == shows_name


def test_env_file_is_read_from_agent_project(cli, provider):
    provider.script("Hello.")
    Path("other/config").mkdir(parents=True)
    Path("other/langgraph.json").write_text("{}")
    Path("other/config/a.yaml").write_text("instructions: Hi\nbase_url: ${ADDRESS}\n")
    Path("other/.env").write_bytes(f"\ufeffGROQ_API_KEY={KEY}\r\n\r\nexport ADDRESS='{provider.url}'\r\n".encode())
    assert cli("run", "other/config/a.yaml").out == "Hello.\n"

    Path("other/.env").write_text(f"A=1\n\nGROQ_API_KEY: {KEY}\n")
    result = cli("run", "other/config/a.yaml")
    assert ".env:3: write each line as NAME=value" in result.err
    assert KEY not in result.err


def test_provider_override_inherits_neither_api_key_nor_model(cli, shop):
    with Provider("Hello.", flavour="openai") as other:
        other.api_key = None
        assert cli("run", shop(model="groq-only"), "--provider", "OpenAI", "--base-url", other.url).code == 0
        assert KEY not in str(other.headers)
        assert other.requests[0]["model"] != "groq-only"


def test_run_completes_when_stdout_or_stderr_is_closed(cli, shop, provider):
    provider.script(lambda request: "Done." if len(request["messages"]) > 2 else call("get_order", id="A1"))
    with spawn_cli("run", shop()) as no_stdout, spawn_cli("run", shop()) as no_stderr:
        no_stdout.stdout.close()
        no_stderr.stderr.close()
        assert no_stdout.stderr.read().splitlines()[-1].startswith("✓ Complete")
        assert (no_stderr.stdout.read(), no_stderr.wait()) == ("Done.\n", 0)
    assert [run["halted"] for run in cli("runs", "--json").json] == [None, None]


def test_help_imports_no_slow_modules():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "loopwright", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"pydantic", "rich", "langgraph", "aiohttp", "asyncio", "loopwright.storage"}
