"""Splits a docstring into a tool's description and its parameters' descriptions."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import docstring_parser
from docstring_parser import DocstringStyle

_INDENTED_LINES = r"(?:\n*[ \t]+\S.*\n)"
_TITLE = r"(?:Args|Arguments|Parameters|Params)"
_NUMPY_ENTRY = r"\n*[\w*][\w*, ]*? :.*\n|\n*[\w*]+(?::.*|(?:, [\w*]+)*)\n(?=[ \t]+\S)"
# Only these sections go to docstring_parser, which drops text that is in none of the sections it knows.
_PARAMETER_SECTIONS = {
    DocstringStyle.GOOGLE: re.compile(rf"^{_TITLE}:[ \t]*\n{_INDENTED_LINES}+", re.M),
    DocstringStyle.NUMPYDOC: re.compile(rf"^{_TITLE} *\n-{{3,}} *\n(?:{_NUMPY_ENTRY}|{_INDENTED_LINES})+", re.M),
    DocstringStyle.REST: re.compile(rf"(?:^:(?:param|parameter|arg|type) .*\n{_INDENTED_LINES}*)+", re.M),
    DocstringStyle.EPYDOC: re.compile(rf"(?:^@(?:param|type) .*\n{_INDENTED_LINES}*)+", re.M),
}


def parse_docstring(docstring: str, parameter_names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return `docstring` without its entries for `parameter_names`, and the text of those entries by name."""
    descriptions: dict[str, str] = {}

    def extract_entries(style: DocstringStyle, section: re.Match[str]) -> str:
        with suppress(docstring_parser.ParseError):
            if entries := docstring_parser.parse(f"\n{section[0]}", style).params:
                other_entries = []
                for entry in entries:
                    text = " ".join((entry.description or "").split())
                    names = re.findall(r"\w+", entry.arg_name)  # NumPy style has `x, y : int`.
                    descriptions.update(dict.fromkeys(names, text))
                    if not all(name in parameter_names for name in names):
                        other_entries.append(f"{entry.arg_name}: {text}\n")
                return "".join(other_entries)
        return section[0]

    text = f"{docstring}\n"
    for style, pattern in _PARAMETER_SECTIONS.items():
        text = pattern.sub(partial(extract_entries, style), text)
    return re.sub(r"\n{3,}", "\n\n", text).strip() if descriptions else docstring, descriptions
