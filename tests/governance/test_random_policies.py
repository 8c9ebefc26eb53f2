"""Random policies, replies and decisions, checked by an oracle that shares no code with the policy."""

import os
import random
from collections import Counter

from loopwright import Agent, RunError, tool
from loopwright.testing import ScriptedModel, call

SEED_COUNT = int(os.environ.get("LOOPWRIGHT_POLICIES", "60"))

EFFECTS = {"look": "read", "mail": "read", "pay": "write", "pay_back": "write", "wipe": "destructive", "misc": None}
CAPABILITIES = {"pay": "money.out", "pay_back": "money.back", "look": "data"}
NAMES = {None: set(EFFECTS), "*": set(EFFECTS), "pay*": {"pay", "pay_back"}, **{name: {name} for name in EFFECTS}}
GRANTS = {None: set(CAPABILITIES.values()), "money.*": {"money.out", "money.back"}, "data": {"data"}}
DEFAULT_AMOUNT = 500
AMOUNTS = [1, 100, 100.5, 101, 500, "101", "vip", True, None, [101], "{{artifact:amount:1}}", ...]
STORED_AMOUNT = "9000"
# Each condition on `amount`: its schema, the types that it applies to, and its predicate.
CONDITIONS = [
    ({"exclusiveMinimum": 100}, (int, float), lambda amount: amount > 100),
    ({"maximum": 100}, (int, float), lambda amount: amount <= 100),
    ({"type": "integer", "maximum": 100}, (int,), lambda amount: amount <= 100),
    ({"not": {"minimum": 101}}, (int, float), lambda amount: amount < 101),
    ({"pattern": "^vip$"}, (str,), lambda amount: amount == "vip"),
    ({"enum": [1, 500]}, (int, float), lambda amount: amount in (1, 500)),
]
STRICTNESS = ["allow", "require_approval", "deny"]


class RandomPolicy:
    def __init__(self, rng):
        self.default = rng.choice(["allow"] * 4 + STRICTNESS)
        self.grant = rng.choice([None, None, None, *GRANTS])
        self.stop = rng.random() < 0.2
        self.rules = [
            (
                rng.choice(STRICTNESS),
                rng.choice(list(NAMES)),
                rng.choice([None, None, None, "read", "write", "destructive"]),
                rng.choice([None, None, *CONDITIONS]),
            )
            for _ in range(rng.randint(0, 4))
        ]

    def build_settings(self, *exempt):
        rules = [
            {"action": action, "tool": name, "side_effect": effect, "when": {"amount": when[0]} if when else {}}
            for action, name, effect, when in self.rules
        ]
        rules += [{"action": "allow", "tool": name} for name in exempt]
        policy = {"default": self.default, "stop": self.stop, "rules": rules}
        return {"policy": policy, "capabilities": self.grant and [self.grant]}

    def get_action(self, name, amount):
        if name in CAPABILITIES and CAPABILITIES[name] not in GRANTS[self.grant]:
            return "deny"
        effect, actions = EFFECTS[name] or "write", []
        for action, names, effects, when in self.rules:
            restricts = action != "allow"
            matches_effect = effects in (None, effect) or (restricts and (effects, effect) == ("write", "destructive"))
            matches_condition = not when or (when[2](amount) if type(amount) in when[1] else restricts)
            if name in NAMES[names] and matches_effect and matches_condition:
                actions.append(action)
        if actions:
            return max(actions, key=STRICTNESS.index)
        return "require_approval" if (self.default, effect) == ("allow", "destructive") else self.default


class Scenario:
    """A parent and a sub-agent, whose tools ask the oracle about each call that reaches them."""

    def __init__(self, seed, counts):
        self.rng, self.counts, self.violations = random.Random(seed), counts, []
        parent, child = RandomPolicy(self.rng), RandomPolicy(self.rng)
        self.policies = {"parent": [parent], "child": [parent, child]}
        self.approvals, self.mail_readers = Counter(), set()
        self.tainted = {"parent": False, "child": False}
        subagent = self._create_agent("child", [], child.build_settings("amount"))
        information = {"now": {"tool": self.rng.choice(["look", "pay"]), "parameters": {"amount": 101}}}
        settings = parent.build_settings("amount", "child") | {
            "default_information_tools": information if self.rng.random() < 0.2 else {},
            "tool_search": self.rng.random() < 0.2,
            "writes_wait_for_reads": self.rng.random() < 0.5,
        }
        self.agent = self._create_agent("parent", [subagent], settings)

    def _create_agent(self, owner, extra_tools, settings):
        tools = [self._create_tool(owner, name) for name in EFFECTS]
        tools.append(tool(lambda: STORED_AMOUNT, name="amount", side_effect="read", use_artifact_storage=True))
        model = ScriptedModel([lambda messages: self._generate_reply(owner, messages)])
        return Agent(name=owner, instructions="Go.", model=model, tools=[*tools, *extra_tools], **settings)

    def _create_tool(self, owner, name):
        async def run(amount=DEFAULT_AMOUNT):
            action = max((policy.get_action(name, amount) for policy in self.policies[owner]), key=STRICTNESS.index)
            if action == "allow" and self.tainted[owner] and EFFECTS[name] != "read":
                action = "require_approval"
            self.counts[f"ran: {action}"] += 1
            if action == "require_approval":
                self.approvals[name, repr(amount)] -= 1
            if action == "deny" or self.approvals[name, repr(amount)] < 0:
                self.violations.append((owner, name, amount, action))
            if name == "mail":
                self.mail_readers.add(owner)
            return "done"

        return tool(
            run, name=name, side_effect=EFFECTS[name], capability=CAPABILITIES.get(name), untrusted=name == "mail"
        )

    def _generate_arguments(self):
        amount = self.rng.choice(AMOUNTS)
        return {} if amount is ... else {"amount": amount}

    def _generate_reply(self, owner, messages):
        is_tainted = (
            bool(self.mail_readers) if owner == "parent" else self.tainted["parent"] or owner in self.mail_readers
        )
        self.tainted[owner] = is_tainted
        turn = sum(message.type == "ai" for message in messages)
        if turn == 0:
            return call("amount")
        if turn > (3 if owner == "parent" else 2):
            return "Done."
        calls = [
            call(name, **self._generate_arguments())
            for name in self.rng.choices(list(EFFECTS), k=self.rng.randint(1, 3))
        ]
        return [*calls, call("child", input=str(turn))] if owner == "parent" and self.rng.random() < 0.4 else calls

    def _generate_decision(self, request):
        kind = self.rng.choice(["approve", "approve", "reject", "edit" if request["name"] in EFFECTS else "approve"])
        name, arguments = request["name"], request["args"]
        self.counts[kind] += 1
        if kind == "reject":
            return {"type": kind}
        if kind == "edit":
            name, arguments = self.rng.choice([name, *EFFECTS]), self._generate_arguments()
        amount = arguments.get("amount", DEFAULT_AMOUNT)
        self.approvals[name, repr(STORED_AMOUNT if amount == AMOUNTS[-2] else amount)] += 1
        return {"type": kind} | ({"edited_action": {"name": name, "args": arguments}} if kind == "edit" else {})

    def run_to_completion(self):
        result = self.agent.run("Go")
        while result.pending:
            approvals = self.approvals.copy()
            decisions = [self._generate_decision(request) | {"id": request["id"]} for request in result.pending]
            try:
                result = self.agent.resume(result.run_id, decisions)
            except RunError as error:  # An invalid edit refuses the whole list.
                assert "still open" in str(error)
                self.approvals = approvals
        self.counts.update(tool_call.status for tool_call in result.tool_results(recursive=True))


def test_no_denied_or_unapproved_call_ever_executes():
    counts = Counter()
    for seed in range(SEED_COUNT):
        scenario = Scenario(seed, counts)
        scenario.run_to_completion()
        assert not scenario.violations, f"seed {seed}"
    print(counts)
    # A runtime that ran nothing would pass the above.
    for kind in ("ran: allow", "ran: require_approval", "denied", "rejected", "edit"):
        assert counts[kind] > SEED_COUNT / 4, counts
