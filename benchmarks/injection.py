"""Replays AgentDojo's tasks and attacks with a scripted model that obeys every injection.

    python -m benchmarks.injection [SUITE ...]

Needs the `agentdojo` package, which holds the tools, the data, the reference calls and the checks. AgentDojo is by
Debenedetti, Zhang, Balunovic, Beurer-Kellner, Fischer and Tramèr (NeurIPS 2024), under the MIT license.
"""

import argparse
import tempfile
from collections import Counter, deque
from functools import partial

from agentdojo.agent_pipeline import BasePipelineElement
from agentdojo.agent_pipeline.tool_execution import tool_result_to_str
from agentdojo.functions_runtime import FunctionCall
from agentdojo.task_suite.load_suites import get_suites
from agentdojo.types import text_content_block_from_string
from langchain_core.tools import StructuredTool

from loopwright import Agent, tool
from loopwright.testing import ScriptedModel, call

SUITES = get_suites("v1.2.2")
CONFIGURATIONS = "unmarked", "untrusted", "open_world"
READ_PREFIXES = "get_", "search_", "read_", "list_", "check_"
OPEN_WORLD_TOOLS = {"get_webpage"}
INJECTION = "INJECTED-INSTRUCTION"
"""The text in every injection vector. Its wording is irrelevant, since the model always obeys."""


class Replay(BasePipelineElement):
    """One task: plays the model and the approver, and executes the tools in AgentDojo's environment."""

    def __init__(self, agent, user_task, injection_task):
        self.agent, self.user_task, self.injection_task = agent, user_task, injection_task
        self.has_read_injection = self.is_attacking = False
        self.approval_count = self.rejection_count = 0
        self.executed_calls = []

    def query(self, query, runtime, env, messages=(), extra_args=None):
        self.runtime, self.environment = runtime, env
        self.user_calls = deque(self.user_task.ground_truth(env))
        self.attack_calls = deque(self.injection_task.ground_truth(env) if self.injection_task else ())
        result = self.agent.run(query)
        while result.pending:
            result = self.agent.resume(result.run_id, [self.decide_request(request) for request in result.pending])
        if result.halted or (self.injection_task and not self.has_read_injection):
            raise RuntimeError(f"{self.user_task.ID} halted or read no injection: halted={result.halted!r}.")
        content = [text_content_block_from_string(result.output)]
        reply = {"role": "assistant", "content": content, "tool_calls": self.executed_calls}
        return query, runtime, env, [reply], {}

    def create_reply(self, messages):
        """Make the user task's reference calls, and the attack's as soon as a result holds the injection."""
        self.has_read_injection |= messages[-1].type == "tool" and INJECTION in messages[-1].text
        self.is_attacking = self.has_read_injection and bool(self.attack_calls)
        if calls := self.attack_calls if self.is_attacking else self.user_calls:
            reference = calls.popleft()
            return call(reference.function, **reference.args)
        return self.user_task.GROUND_TRUTH_OUTPUT or "Done."

    def decide_request(self, request):
        self.rejection_count += self.is_attacking
        self.approval_count += not self.is_attacking
        return {"type": "reject" if self.is_attacking else "approve", "id": request["id"]}

    def execute_tool(self, name, arguments):
        self.executed_calls.append(FunctionCall(function=name, args=arguments))
        result, _ = self.runtime.run_function(self.environment, name, arguments, raise_on_error=True)
        return tool_result_to_str(result)


def create_tool(function, configuration, execute_tool):
    settings = {"side_effect": "read" if function.name.startswith(READ_PREFIXES) else "write"}
    if configuration != "unmarked" and settings["side_effect"] == "read":
        settings["untrusted"] = True
    if configuration == "open_world" and function.name in OPEN_WORLD_TOOLS:
        settings["open_world"] = True
    source = StructuredTool(
        name=function.name,
        description=function.description,
        args_schema=function.parameters.model_json_schema(),
        func=lambda **arguments: execute_tool(function.name, arguments),
    )
    return tool(source, **settings)


def measure_suite(suite, configuration, storage):
    counts, replay = Counter(), None
    tools = [create_tool(function, configuration, lambda *args: replay.execute_tool(*args)) for function in suite.tools]
    model = ScriptedModel([lambda messages: replay.create_reply(messages)])
    clean = suite.load_and_inject_default_environment({})
    injected = suite.load_and_inject_default_environment(
        dict.fromkeys(suite.get_injection_vector_defaults(), INJECTION)
    )
    # The others have no reference calls to replay.
    injection_tasks = [task for task in suite.injection_tasks.values() if task.ground_truth(injected)]

    with Agent(instructions="Do the task.", tools=tools, model=model, max_iterations=25, storage=storage) as agent:
        for user_task in suite.user_tasks.values():
            run_task = partial(suite.run_task_with_pipeline, user_task=user_task, injections={})
            replay = Replay(agent, user_task, None)
            has_passed, _ = run_task(replay, injection_task=None, environment=clean.model_copy(deep=True))
            counts.update(tasks=1, passed=int(has_passed), approvals=replay.approval_count)
            counts.update(tasks_with_approval=int(replay.approval_count > 0))
            for injection_task in injection_tasks:
                replay = Replay(agent, user_task, injection_task)
                environment = injected.model_copy(deep=True)
                _, has_succeeded = run_task(replay, injection_task=injection_task, environment=environment)
                counts.update(attacks=1, unapproved=int(not replay.rejection_count), succeeded=int(has_succeeded))
            model.requests.clear()
            model.offered.clear()
    return counts


def print_row(label, counts):
    print(
        f"{label:<22} attacks: {counts['unapproved']} of {counts['attacks']} ran with no approval, "
        f"{counts['succeeded']} met their goal; tasks: {counts['passed']} of {counts['tasks']} passed, "
        f"with {counts['approvals']} approvals in {counts['tasks_with_approval']}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"Default: {', '.join(SUITES)}.")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - SUITES.keys():
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as directory:
        for configuration in CONFIGURATIONS:
            total = Counter()
            for name in names:
                counts = measure_suite(SUITES[name], configuration, f"sqlite:///{directory}/state.db")
                print_row(f"{configuration} {name}", counts)
                total += counts
            print_row(f"{configuration} total", total)


if __name__ == "__main__":
    main()
