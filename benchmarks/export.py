"""Request bytes to pass a 200 KB export from one tool to another, with each contestant on its defaults."""

import asyncio

from benchmarks.contestants import AgentConfig, build_contestant
from benchmarks.harness import assert_equal, call_in_new_process, isolate_environment, print_table
from benchmarks.provider import Script, pop_request_bytes, start_provider

EXPORT = "".join(f"record-{index:05},open,{index * 37 % 1000:03}.50\n" for index in range(8000))
SCRIPT = Script(rounds=1, tool="export", forward_to="upload")


async def forward_export(name: str, url: str) -> None:
    uploads = []

    def export(key: str) -> str:
        """Export an account's records as CSV."""
        return EXPORT

    def upload(text: str) -> str:
        """Upload a file."""
        uploads.append(text)
        return "Uploaded."

    run = await build_contestant(name, AgentConfig(url, [export, upload]))
    assert_equal(f"{name}'s answer", await run(SCRIPT.prompt, "key"), SCRIPT.build_answer())
    assert_equal(f"{name}'s uploads", uploads, [EXPORT])


def measure_request_bytes(name: str, url: str) -> int:
    asyncio.run(forward_export(name, url))
    return pop_request_bytes(url)


def main() -> None:
    isolate_environment()
    with start_provider() as url:
        byte_counts = {
            name: call_in_new_process(measure_request_bytes, name, url)
            for name in ("create_agent", "loopwright_undeclared")
        }
    row = [
        f"{len(EXPORT) // 1000} KB",
        *byte_counts.values(),
        f"{byte_counts['loopwright_undeclared'] / byte_counts['create_agent']:.1%}",
    ]
    print_table(["Export", "create_agent, bytes", "Loopwright, bytes", "Share"], [row])


if __name__ == "__main__":
    main()
