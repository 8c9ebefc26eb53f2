"""The editor's cards: one for each entry of `tools`, with its settings and restrictions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from loopwright.core.errors import ConfigError
from loopwright.inspector.editor.catalog import CatalogEntry, get_tool_source, matches_glob
from loopwright.inspector.editor.fields import Field, Submission, apply_fields, set_value, to_list
from loopwright.inspector.editor.layout import get_tool_fields
from loopwright.settings.tools import ToolEntry, to_tool_entry
from loopwright.tools.bound import expand_parameter_aliases
from loopwright.tools.connections import is_glob
from loopwright.utils.json_values import to_text

MASK = "\N{BULLET}" * 8


class RestrictionRow(NamedTuple):
    parameter: str
    rule: str
    """`allow`, `force` or `hide`."""
    values: str


@dataclass(frozen=True)
class ToolCard:
    """One entry of the `tools` list."""

    key: str
    """The entry's index in the file, or its source if the entry is new."""
    raw_entry: Any

    @property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = to_tool_entry(self.raw_entry)
        return settings

    @property
    def kind(self) -> str:
        return next((kind for kind in ("python", "agent") if kind in self.settings), "use")

    @property
    def source(self) -> str:
        return get_tool_source(self.raw_entry)

    @property
    def is_glob(self) -> bool:
        return self.kind == "use" and is_glob(ToolEntry(use=self.source))

    @property
    def fields(self) -> list[Field]:
        return get_tool_fields(is_glob=self.is_glob)

    @property
    def restrictions(self) -> dict[str, Any]:
        restrictions = self.settings.get("restrictions")
        return restrictions if isinstance(restrictions, dict) else {}

    @property
    def rows(self) -> list[RestrictionRow]:
        return [
            _build_restriction_row(name, rule) for name, rule in self.restrictions.items() if isinstance(rule, dict)
        ]

    def apply_edits(self, submission: Submission) -> Any:
        form, settings = submission.form, apply_fields(self.fields, self.settings, submission, f"{self.key}|")
        columns = [form.getlist(f"{self.key}|{column}") for column in RestrictionRow._fields]
        submitted = map(RestrictionRow._make, zip(*columns, strict=False))
        rows = [row for row in submitted if (row.parameter + row.values).strip()]
        if f"{self.key}|restrictions" in form and rows != self.rows:
            if len({row.parameter.strip() for row in rows}) < len(rows):
                raise ConfigError(f"{self.source} has two restrictions on one parameter. Keep one.")
            restrictions = {row.parameter.strip(): self._parse_restriction(row) for row in rows}
            set_value(settings, "restrictions", restrictions or None)
        return self.raw_entry if settings == self.settings else settings

    def _parse_restriction(self, row: RestrictionRow) -> Any:
        if row in self.rows:
            return self.restrictions[row.parameter]
        if not row.parameter.strip() or not row.values.strip() or MASK in row.values:
            raise ConfigError(f"{self.source}: type both a parameter and a value for each restriction that you change.")
        if match := re.search(r"(?m)^ *(\{[\w. ]+\}) *$", row.values):
            raise ConfigError(f"{self.source}: {match[1]} is constant text. For a variable, write {{{match[1]}}}.")
        if row.rule == "allow":
            return {"allow": [line.strip() for line in row.values.split("\n") if line.strip()]}
        return {"force": row.values.strip(), **({"hide": True} if row.rule == "hide" else {})}


def list_tool_cards(data: dict[str, Any]) -> list[ToolCard]:
    return [ToolCard(str(index), raw_entry) for index, raw_entry in enumerate(to_list(data.get("tools")))]


def apply_tool_edits(data: dict[str, Any], submission: Submission, find_tool: Callable[[str], CatalogEntry]) -> None:
    """Apply the submitted cards to `data`."""
    existing_cards, form = list_tool_cards(data), submission.form
    tools = [card.apply_edits(submission) for card in existing_cards if card.key not in form.getlist("remove")]
    globs = [card for entry in tools if (card := ToolCard("", entry)).is_glob]
    for source in dict.fromkeys(form.getlist("add")):
        tool = find_tool(source)
        tools.append(
            _inherit_restrictions(ToolCard(source, ToolCard(source, tool.entry).apply_edits(submission)), tool, globs)
        )
    if tools != [card.raw_entry for card in existing_cards]:
        set_value(data, "tools", tools or None)


def _inherit_restrictions(card: ToolCard, tool: CatalogEntry, globs: list[ToolCard]) -> Any:
    """A glob's restrictions reach only the operations that it selects, and not one that it matches but excludes."""
    inherited: dict[str, Any] = {}
    for glob in globs:
        is_selected = glob.source in tool.globs.values() and not glob.settings.get("exclude")
        if not is_selected and matches_glob(tool, ToolEntry(use=glob.source, tags=to_list(glob.settings.get("tags")))):
            schema = tool.tool.get_validation_schema() if tool.tool else {}
            inherited |= expand_parameter_aliases(glob.restrictions, schema)
    return card.settings | {"restrictions": inherited | card.restrictions} if inherited else card.raw_entry


def _build_restriction_row(parameter: str, restriction: dict[str, Any]) -> RestrictionRow:
    if "allow" in restriction:
        return RestrictionRow(parameter, "allow", "\n".join(map(to_text, to_list(restriction["allow"]))))
    value = to_text(restriction.get("force"))
    if not restriction.get("hide"):
        return RestrictionRow(parameter, "force", value)
    # A hidden constant may be a secret.
    return RestrictionRow(parameter, "hide", value if value.startswith("{{") else MASK)
