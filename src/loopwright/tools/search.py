"""The built-in tool that finds tools, for agents that have too many to list."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from loopwright.core.tool import ToolSpec

TOOL_SEARCH = ToolSpec(
    "tool_search",
    "Find the tools for a task. You have many more than are listed; those that this finds can then be called.",
    {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "A few words on what to do, or a tool's name."}},
        "required": ["query"],
        "additionalProperties": False,
    },
)
MAX_TOOLS = 128
MAX_RESULTS = 5
_STOP_WORDS = {"a", "an", "the", "of", "for", "to", "in", "on", "from", "with", "by"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")


class ToolIndex:
    """Ranks by the rarity of the words that a tool shares with the query, and by how little else its title says."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._titles: dict[str, tuple[set[str], set[str]]] = {}
        self._weights: dict[str, dict[str, float]] = defaultdict(dict)
        for spec in specs:
            text = spec.description[:300]
            titles = self._titles[spec.name] = _tokenize_text(spec.name), _tokenize_text(re.split(r"\.\s|\n", text)[0])
            for word in _tokenize_text(text).union(*titles):
                self._weights[word][spec.name] = 1 if any(word in title for title in titles) else 0.3

    def find(self, query: str) -> list[ToolSpec]:
        words = _tokenize_text(query)
        scores: dict[str, float] = defaultdict(float)
        for word in sorted(words):
            tool_weights = self._weights.get(word, {})
            for name, weight in tool_weights.items():
                scores[name] += weight * math.log(1 + len(self._specs) / len(tool_weights))
        for name in scores:
            scores[name] *= 1 + max(len(title & words) / (len(title) or 1) for title in self._titles[name])
        if query.strip() in self._specs:
            scores[query.strip()] = math.inf
        return [self._specs[name] for name in sorted(scores, key=lambda name: (-scores[name], name))[:MAX_RESULTS]]


def describe_search_results(specs: Sequence[ToolSpec]) -> str:
    if not specs:
        return "No tool matches. Try other words."
    lines = [f"- {spec.name}: {' '.join(spec.description.split())[:160]}" for spec in specs]
    return "\n".join(["You can now call these. If none fits, search again with other words.", *lines])


def _tokenize_text(text: str) -> set[str]:
    words = {word.lower() for word in _WORD.findall(text)} - _STOP_WORDS
    return {re.sub(r"(?<=...)(?:ies|es|ing|ed|[ey]|(?<!s)s)$", "", word) for word in words}
