"""What `pii` masks and leaves, and that no built-in guardrail blocks the event loop."""

import asyncio
import hashlib
import json
import random
import re
import time
import uuid

import pytest

from loopwright import tool
from loopwright.governance.pii import mask_pii
from loopwright.testing import call
from support.scripted import create_scripted_agent, get_last_message

EXAMPLES = {
    "4111 1111 1111 1111": "[card]",
    "3782-822463-10005": "[card]",
    "6200 0000 0000 0000 000": "[card]",
    "GB82 WEST 1234 5698 7654 32": "[iban]",
    "gb82 west 1234 5698 7654 32": "[iban]",
    "de89370400440532013000": "[iban]",
    "DE89-3704-0044-0532-0130-00": "[iban]",
    "078-05-1120": "[ssn]",
    "+44 20 7946 0958": "[phone]",
    "(555) 123-4567": "[phone]",
    "ann.lee@example.org": "[email]",
    "josé@example.org": "[email]",
    "192.0.2.1": "[ip]",
    "2001:db8::1": "[ip]",
    "2001:0DB8:85A3:0000:0000:8A2E:0370:7334": "[ip]",
    "fe80::1ff:fe23:4567:890a": "[ip]",
    "::ffff:192.0.2.1": "[ip]",
    "::1": "[ip]",
}
SPELLINGS = {
    "plain": lambda text: text,
    "no-break": lambda text: text.replace(" ", "\xa0").replace("-", "\u2011"),
    "narrow space and en dash": lambda text: text.replace(" ", "\u202f").replace("-", "\u2013"),
    "ideographic space and minus": lambda text: text.replace(" ", "\u3000").replace("-", "\u2212"),
    "full-width": lambda text: re.sub("[!-~]", lambda match: chr(ord(match[0]) + 0xFEE0), text),
    "Arabic-Indic": lambda text: re.sub("[0-9]", lambda match: chr(0x660 + int(match[0])), text),
    "mathematical": lambda text: re.sub("[0-9]", lambda match: chr(0x1D7CE + int(match[0])), text),
    "zero-width": "\u200b\xad\ufeff\u2060".join,
    "HTML": lambda text: text.replace(" ", "&nbsp;").replace("@", "&#64;"),
    "URL": lambda text: text.replace(" ", "%20").replace("@", "%40").replace("+", "%2B"),
}
ORDINARY_TEXT = [
    "10:00:00, 2030-01-02T10:00:00.123+01:00, Wed Oct 10 20:19:24 +0000 2018",
    "std::vector, a::b, dead::beef, Face::add, c0de::run, ::add, x :: Int, p::before",
    "rows[::1], rows[1::2], rows[::2], rows[:, ::1], rows[100::20]",
    "00:1a:2b:3c:4d:5e, 00:1a:2b:ff:fe:3c:4d:5e, 43:51:43:a1:b5:fc:8b:b7:0a:3a:a9:b1:0f:66:73:a8",
    "0.4111111111111111, 4111111111111112, 1798919188123, v1.2.3.4.5, a@b, @example.org",
    "ab4111111111111111cdef0123456789, aaaaaaaa-4111-1111-1111-1111abcdefab",
    "\uff11\uff12\xa0€ — 5\u200b0\\u00a0%, 日本語 &nbsp; C:\\new\\table",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_pii_is_masked_in_any_spelling_and_at_any_depth_of_json_escaping(spelling):
    for example, label in EXAMPLES.items():
        text, expected = (f"é\xa0is\n{value}\tor {value}, ok" for value in (SPELLINGS[spelling](example), label))
        for _ in range(3):
            assert mask_pii(text) == expected
            text, expected = json.dumps(text), json.dumps(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ip:2001:db8::1: refused", "ip:[ip]: refused"),
        ("http://[2001:db8::1]:8080/, 2001:db8::/32", "http://[[ip]]:8080/, [ip]/32"),
        ("2001:db8:0:0:0:0:0:1:8080", "[ip]:8080"),
        ("地址\uff1a2001:db8::1。卡号４１１１１１１１１１１１１１１１。", "地址\uff1a[ip]。卡号[card]。"),
        ("SSN—078-05-1120—ann@example.org—thanks", "SSN—[ssn]—[email]—thanks"),
        ("cc4111111111111111², 4111 1111 1111 1111 123", "cc[card]², [card] 123"),
        ("be68 5390 0754 7034 from me", "[iban] from me"),
        ("4111" + "\u200b" * 50_000 + "111111111111", "[card]"),
    ],
    ids=range(8),
)
def test_adjacent_text_is_kept(text, expected):
    assert mask_pii(text) == expected


@pytest.mark.parametrize("text", ORDINARY_TEXT)
def test_ordinary_text_is_not_masked(text):
    assert mask_pii(text) == text


def test_hashes_and_uuids_are_not_masked():
    digests = [hashlib.sha256(str(number).encode()).hexdigest() for number in range(5000)]
    values = [value for digest in digests for value in (digest, digest[:32].upper(), str(uuid.UUID(digest[:32])))]
    assert [value for value in values if mask_pii(f"{value} is it") != f"{value} is it"] == []


def test_chunk_boundaries_do_not_change_the_result():
    text = json.dumps(" or ".join(EXAMPLES).replace(" ", "\xa0"))
    for length in range(7400, 9300, 13):
        assert mask_pii(" " * length + text) == " " * length + mask_pii(text)


def test_pii_reaches_the_model_masked_through_run_and_graph():
    text = "4111\xa01111\xa01111\xa01111, gb82west12345698765432, 2001:db8::1"
    read_row = tool(lambda: json.dumps(text), name="read_row", side_effect="read")
    guardrails = {"input": "pii", "observations": "pii"}
    for run in (lambda agent: agent.run(text)), (lambda agent: agent.graph.invoke({"input": text})):
        agent = create_scripted_agent(call("read_row"), "Done.", tools=[read_row], guardrails=guardrails)
        run(agent)
        assert get_last_message(agent, 0) == get_last_message(agent, 1).strip('"') == "[card], [iban], [ip]"


@pytest.mark.parametrize(
    "unit",
    ["a", "1", "a@", "a@b.", "@a", "4111 ", "AA11 ", "+1", "1.", ":", "a:", "\\", "\\n", "1\u200b", "\xa0", "&#1"],
)
def test_time_is_linear_on_repetitive_text(unit):
    def measure_seconds(length):
        started_at = time.thread_time()
        mask_pii(unit * (length // len(unit)))
        return time.thread_time() - started_at

    assert measure_seconds(160_000) < 24 * measure_seconds(20_000) + 0.05


@pytest.mark.parametrize(
    "guardrail", ["pii", {"regex": r"\w{1,48}[@#]\w"}, {"regex": r"\w{1,48}[@#]\w", "replace": ""}]
)
async def test_other_runs_write_in_time_while_a_guardrail_scans_5_megabytes(guardrail):
    hex_text = random.Random(0).randbytes(2_500_000).hex()
    write_started = asyncio.Event()

    @tool(side_effect="read")
    async def dump() -> str:
        await write_started.wait()
        return hex_text

    @tool(side_effect="write", timeout=1)
    async def save() -> str:
        write_started.set()
        for _ in range(10):
            await asyncio.sleep(0.02)
        return "saved"

    scanner = create_scripted_agent(call("dump"), "Done.", tools=[dump], guardrails={"observations": guardrail})
    scan, statuses = asyncio.create_task(scanner.arun()), []
    while not scan.done():
        statuses.append((await create_scripted_agent(call("save"), "Done.", tools=[save]).arun()).calls[0].status)
    assert set(statuses) == {"ok"}
    assert (scan.result().halted, scan.result().calls[0].result == hex_text) == (None, True)


def test_regex_with_catastrophic_backtracking_times_out(monkeypatch):
    monkeypatch.setattr("loopwright.governance.guardrails.TIMEOUT_SECONDS", 0.2)
    result = create_scripted_agent("Done.", guardrails={"input": {"regex": "(a|aa)+$"}}).run("a" * 80 + "!")
    assert (result.halted, "timed out" in result.reason) == ("guardrail", True)


def test_compiled_regex_keeps_its_flags():
    guardrail = {"regex": re.compile(r"^id\w+", re.ASCII | re.IGNORECASE | re.MULTILINE), "replace": "-"}
    assert create_scripted_agent("x\nID7é", guardrails={"output": guardrail}).run().output == "x\n-é"
