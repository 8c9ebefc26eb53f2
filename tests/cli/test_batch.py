import json
import signal
import threading
import time
from pathlib import Path

import pytest

from support.command_line import Terminal, spawn_cli, wait_until
from support.provider import call, error

ALLOW_REFUNDS = {"rules": [{"tool": "refund", "action": "allow"}]}


def get_order_id(request):
    return request["messages"][0]["content"].split("<")[1].split(">")[0]


def refund_order(request):
    order_id = get_order_id(request)
    return f"Done {order_id}." if request["messages"][-1]["role"] == "tool" else call("refund", id=order_id, amount=5)


def read_results(file="results.jsonl"):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@pytest.fixture
def arguments(shop, provider):
    """Return a function that writes the agent file and the rows file, and returns the command's arguments."""
    provider.script(refund_order)

    def write_files(rows, file="rows.csv", **settings):
        Path(file).write_bytes(rows if isinstance(rows, bytes) else rows.encode())
        agent_file = shop(**{"instructions": "Refund <{{id}}>.", "policy": ALLOW_REFUNDS} | settings)
        return ["batch", agent_file, file, "--output", "results.jsonl"]

    return write_files


def test_output_has_one_line_for_each_row_in_order(cli, arguments, refunds):
    result = cli(*arguments("id\n007\n8\n8\n"))
    assert result.code == 0 and "3 rows" in result.out and "$" in result.out and "complete  3" in result.out
    lines = [(line["row"], line["variables"], line["output"]) for line in read_results()]
    assert lines == [(1, {"id": "007"}, "Done 007."), (2, {"id": "8"}, "Done 8."), (3, {"id": "8"}, "Done 8.")]
    assert sorted(refunds()) == [["007", 5], ["8", 5], ["8", 5]]


@pytest.mark.parametrize("lost", ["nothing", "output", "storage"])
def test_repeat_runs_only_new_rows(cli, arguments, refunds, provider, lost):
    cli(*arguments("id,note\n1,a\n2,b\n"))
    if lost == "output":
        Path("results.jsonl").unlink()
    options = ["--storage", "other.db"] if lost == "storage" else []
    assert cli(*arguments("note,id\nc,3\nb,2\na,1\n"), *options).code == 0
    assert [line["output"] for line in read_results()] == ["Done 3.", "Done 2.", "Done 1."]
    assert (len(refunds()), len(provider.requests)) == (3, 6)


@pytest.mark.parametrize("failing_role", ["user", "tool"])
def test_failed_row_is_retried_and_its_write_is_made_once(cli, arguments, refunds, provider, failing_role):
    def fail_second_order(request):
        is_failing = (get_order_id(request), request["messages"][-1]["role"]) == ("2", failing_role)
        return error(401) if is_failing else refund_order(request)

    command = arguments("id\n1\n2\n")
    provider.script(fail_second_order)
    for _ in range(2):
        result = cli(*command)
        assert result.code == 1 and "provider_error  1" in result.out and "Row 2:" in result.err
    provider.script(refund_order)
    assert cli(*command).code == 0
    Path("results.jsonl").unlink()
    assert cli(*command).code == 0
    assert [line["output"] for line in read_results()] == ["Done 1.", "Done 2."]
    assert sorted(refunds()) == [["1", 5], ["2", 5]]


def test_failed_row_is_not_retried_without_its_ledger(cli, arguments, refunds, provider):
    command = arguments("id\n1\n")
    provider.script(call("refund", id="1", amount=5), error(401), refund_order)
    cli(*command)
    result = cli(*command, "--storage", "other.db")
    assert (result.code, len(refunds())) == (1, 1) and "Not retried" in result.err


def test_invalid_output_is_retried_only_if_the_row_made_no_write(cli, arguments, refunds, provider):
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    command = arguments("id\n1\n2\n", output_schema=schema)

    def give_invalid_output(request):
        is_write_due = get_order_id(request) == "1" and not refunds()
        return call("refund", id="1", amount=5) if is_write_due else call("final_output", count="many")

    provider.script(give_invalid_output)
    assert "invalid_output  2" in cli(*command).out
    provider.script(lambda request: call("final_output", count=1))
    assert "could repeat its writes" in cli(*command).err
    assert [line["halted"] for line in read_results()] == ["invalid_output", None]


def test_paused_row_is_updated_after_its_decision(cli, arguments, refunds):
    command = arguments("id\n1\n", policy={})
    assert (cli(*command).code, cli(*command).code, refunds()) == (4, 4, [])
    assert cli("resume", read_results()[0]["runId"], "--approve").code == 0
    assert (cli(*command).code, read_results()[0]["output"], len(refunds())) == (0, "Done 1.", 1)


def test_dry_run_does_not_count_as_finished(cli, arguments, refunds):
    command = arguments("id\n1\n")
    assert (cli(*command, "--dry-run").code, refunds()) == (0, [])
    assert (cli(*command).code, len(refunds()), len(read_results())) == (0, 1, 1)


def test_concurrency_is_bounded(cli, arguments, provider):
    barrier, running, counts = threading.Barrier(3, timeout=30), set(), []

    def reply_in_groups(request):
        running.add(get_order_id(request))
        barrier.wait()
        time.sleep(0.05)
        counts.append(len(running))
        running.remove(get_order_id(request))
        return "Done."

    command = arguments("id\n" + "\n".join("123456789"))
    provider.script(reply_in_groups)
    assert (cli(*command, "--concurrency", 3).code, max(counts)) == (0, 3)


def test_dotted_column_is_a_nested_variable(cli, arguments, refunds):
    assert cli(*arguments("order.id,No.\n007,1\n", instructions="Refund <{{order.id}}>.")).code == 0
    assert refunds() == [["007", 5]]


def test_json_row_without_a_variable_fails_alone(cli, arguments, provider):
    result = cli(*arguments('{"id": 1, "input": "Be quick."}\n\n{"name": "x"}\n', "rows.jsonl"))
    first, second = read_results()
    assert (result.code, first["output"], second["halted"]) == (1, "Done 1.", "error") and "id" in second["error"]
    assert provider.requests[0]["messages"][-1]["content"] == "Be quick."


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid;note\r\n007;"a, b\r\nc"\r\n;\r\n\r\n8;é\r\n'.encode(),
        'id\tnote\t\n007\t"a, b\nc"\t\n8\té\t'.encode("utf-16"),
        'sep=;\r;;\r"id"; note\r007; "a, b\rc"\r8 ;é'.encode(),
    ],
)
def test_spreadsheet_csv_gives_the_same_rows_as_a_clean_one(cli, arguments, refunds, content):
    cli(*arguments('id,note\n007,"a, b\nc"\n8,é\n'))
    expected = read_results()
    assert "2 already complete" in cli(*arguments(content)).out
    assert read_results() == expected and len(refunds()) == 2


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("rows.csv", "id,note\n1,a\n2,b,c\n", "rows.csv:3: column 3 has a value"),
        ("rows.csv", "id,note\n1,a\n2\n", "rows.csv:3: the row has 1 of the 2 cells"),
        ("rows.csv", "Orders,\nid,note\n1,a\n", "Remove any title"),
        ("rows.csv", "id,id\n1,2\n", 'two columns named "id"'),
        ("rows.csv", "id\n1\nid\n", "repeats the header"),
        ("rows.csv", 'id\n1\n"2\n3\n', "not valid CSV"),
        ("rows.csv", b"id\n\xe9\n", "not UTF-8"),
        ("rows.csv", "id\n", "has no rows"),
        ("rows.jsonl", '{"id": 1}\n[2]\n', "rows.jsonl:2: each line must be one JSON object"),
        ("rows.xlsx", "PK", "ends in one of .csv"),
    ],
)
def test_invalid_rows_file_is_refused_before_any_run(cli, arguments, provider, file, content, expected):
    result = cli(*arguments(content, file))
    assert (result.code, provider.requests) == (2, []) and expected in result.err


def test_changed_columns_are_refused(cli, arguments, refunds):
    cli(*arguments("id\n1\n"))
    result = cli(*arguments("id,note\n1,a\n"))
    assert (result.code, len(refunds()), len(read_results())) == (2, 1, 1) and "other columns" in result.err


def test_unrelated_output_file_is_not_replaced(cli, arguments):
    result = cli(*arguments('{"id": 1}', "results.jsonl"))
    assert result.code == 2 and Path("results.jsonl").read_text() == '{"id": 1}'


def test_agent_without_storage_is_refused(cli, arguments):
    assert "needs storage" in cli(*arguments("id\n1\n", storage=None)).err


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_stopped_batch_continues_and_repeats_no_write(cli, arguments, refunds, provider, signal_number):
    is_blocked, is_released = threading.Event(), threading.Event()

    def block_after_second_write(request):
        if (get_order_id(request), request["messages"][-1]["role"]) == ("2", "tool"):
            is_blocked.set()
            is_released.wait(60)
        return refund_order(request)

    command = [*arguments("id\n1\n2\n3\n"), "--concurrency", "1"]
    provider.script(block_after_second_write)
    with spawn_cli(*command) as process:
        wait_until(is_blocked.is_set)
        assert "Another batch is writing" in cli(*command).err
        process.send_signal(signal_number)
        process.stderr.readline()
        is_released.set()
        process.communicate()
    assert (process.returncode, len(read_results())) == ((130, 2) if signal_number == signal.SIGINT else (-9, 1))
    with Path("results.jsonl").open("a") as file:
        file.write('{"row":2,"vari')
    assert cli(*command).code == 0
    assert [line["output"] for line in read_results()] == ["Done 1.", "Done 2.", "Done 3."]
    assert refunds() == [["1", 5], ["2", 5], ["3", 5]]


def test_terminal_shows_progress(arguments):
    with Terminal(*arguments("id\n1\n2\n")) as terminal:
        assert terminal.expect("2/2").expect("2 rows").wait_for_exit() == 0
