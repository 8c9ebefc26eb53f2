"""Runs the back-office cases on LangChain's create_agent, and scores them as `loopwright eval` does.

Needs `langchain` beside `loopwright[local]`: python -m benchmarks.quality CASES TRANSCRIPTS_DIRECTORY
The model, its server and settings, the instructions and the tools' schemas all come from the cases' agent file.
"""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import StructuredTool, ToolException
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from loopwright import Agent, Result
from loopwright.core.result import ToolResult, Usage
from loopwright.core.tool import ToolSpec
from loopwright.demo.service import BackOffice
from loopwright.evals.cases import Case, Suite, open_fixture
from loopwright.evals.judging import EvalUsage, Failure, check_budget, check_run
from loopwright.models import local

ROUTES = {
    "backoffice_getKyc": ("GET", "/players/{player_id}/kyc"),
    "backoffice_listDeposits": ("GET", "/players/{player_id}/deposits"),
    "backoffice_getPaymentMethod": ("GET", "/payment-methods/{method_id}"),
    "backoffice_flagPlayer": ("POST", "/players/{player_id}/flags"),
    "backoffice_postMessage": ("POST", "/channel/messages"),
}


def build_http_tool(spec: ToolSpec, service: BackOffice) -> StructuredTool:
    """Return an HTTP error and its body to the model. Unhandled, it would end the run."""
    method, path = ROUTES[spec.name]

    def send_request(**arguments: Any) -> str:
        if missing := [name for name in spec.parameters["required"] if name not in arguments]:
            raise ToolException(f"Error: missing arguments: {', '.join(missing)}")
        response = httpx.request(
            method,
            service.url + path.format_map({name: quote(str(value), safe="") for name, value in arguments.items()}),
            json=arguments if method == "POST" else None,
            headers={"Authorization": f"Bearer {service.token}"},
            trust_env=False,
        )
        if response.is_error:
            raise ToolException(f"Error: HTTP {response.status_code} {response.reason_phrase}: {response.text}")
        return response.text

    return StructuredTool(
        name=spec.name,
        description=spec.description,
        args_schema=spec.parameters,
        func=send_request,
        handle_tool_error=True,
    )


def build_result(messages: Sequence[BaseMessage], seconds: float) -> Result:
    """Convert one run's messages to the `Result` that the eval checks take."""
    replies = [message for message in messages if isinstance(message, AIMessage)]
    usages = [reply.usage_metadata for reply in replies if reply.usage_metadata]
    succeeded_ids = {
        message.tool_call_id for message in messages if isinstance(message, ToolMessage) and message.status == "success"
    }
    calls = tuple(
        ToolResult(call["name"], call["args"], "ok" if call["id"] in succeeded_ids else "failed")
        for reply in replies
        for call in reply.tool_calls
    )
    limit_reached = not replies[-1].usage_metadata  # The middleware wrote it, not the model.
    return Result(
        output=replies[-1].text,
        halted="max_iterations" if limit_reached else None,
        reason=replies[-1].text if limit_reached else None,
        iterations=sum(bool(reply.tool_calls) for reply in replies),
        ai_calls=len(usages),
        tool_calls=len(calls),
        model="",
        provider="local",
        duration_ms=round(seconds * 1000),
        run_id="",
        usage=Usage(sum(usage["input_tokens"] for usage in usages), sum(usage["output_tokens"] for usage in usages), 0),
        calls=calls,
    )


def run_case(suite: Suite, case: Case, reference_agent: Agent, model: ChatOpenAI) -> dict[str, Any]:
    tools = reference_agent.definition.registry.tools.values()
    aliases = {tool.name: tool.aliases for tool in tools}
    results: list[Result] = []
    failures: list[Failure] = []
    messages: list[BaseMessage] = []
    with open_fixture(suite) as fixture:
        agent = create_agent(
            model,
            [build_http_tool(tool.spec, fixture.state) for tool in tools],
            system_prompt=reference_agent.settings.instructions,
            middleware=[ModelCallLimitMiddleware(run_limit=reference_agent.settings.max_iterations + 1)],
            checkpointer=InMemorySaver(),
        )
        for run in case.runs:
            started, history_length = time.perf_counter(), len(messages)
            state = agent.invoke({"messages": [("user", run.input)]}, {"configurable": {"thread_id": case.name}})
            messages = state["messages"]
            results.append(build_result(messages[history_length:], time.perf_counter() - started))
            failures += check_run(run, results[-1], aliases, suite.functions, fixture.state)
    spent = EvalUsage.from_results(results)
    failures += check_budget(suite.get_budget(case), spent)
    transcript = [message.model_dump(include={"type", "content", "tool_calls"}) for message in messages]
    return {"failures": list(map(str, failures)), **vars(spent), "messages": transcript}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="a cases file of config/evals")
    parser.add_argument("transcripts", type=Path, help="the directory for each case's transcript")
    arguments = parser.parse_args()
    cases, output_directory = arguments.cases, arguments.transcripts
    output_directory.mkdir(parents=True, exist_ok=True)

    suite = Suite.load(cases)
    with Agent.from_file(cases.with_name(str(suite.file.agent)), storage=None) as reference_agent:
        server = local.serve(reference_agent.settings.model)
        model = ChatOpenAI(
            model=server.name,
            base_url=server.base_url,
            api_key=server.api_key,
            temperature=reference_agent.settings.temperature,
            extra_body={"max_tokens": reference_agent.settings.max_output_tokens},
        )
        passed = 0
        for case in suite.file.cases:
            report = run_case(suite, case, reference_agent, model)
            (output_directory / f"{case.name}.json").write_text(json.dumps(report, indent=2))
            passed += not report["failures"]
            print("FAIL" if report["failures"] else "pass", case.name, *report["failures"], sep="  ", flush=True)
    print(f"create_agent passed {passed} of {len(suite.file.cases)} cases.")


if __name__ == "__main__":
    main()
