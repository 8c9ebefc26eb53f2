"""Masks personal data that has a recognizable format.

Patterns run on a normalized copy of the text, and their spans are masked in the original. Every repetition is bounded,
so the time is linear. A regex call holds the GIL, so each one covers a single chunk.
"""

import html
import json
import re
import socket
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from heapq import merge
from itertools import chain
from string import ascii_letters
from typing import NamedTuple

_Span = tuple[int, int]

_CHUNK_CHARS = 8192
_OVERLAP_CHARS = 1024
"""Longer than any match with its lookahead, so that a chunk's end truncates none."""

_ZERO_WIDTH = "\u200b"
_DASH = "\u2013"
"""Stands for the dashes that punctuate prose. Like a hyphen it separates digits, but it ends an email address."""
_HYPHENS = "-\u2010\u2011\u2212\ufe63"
_ENCODED_CHARACTER = re.compile(
    rf"{_ZERO_WIDTH}{{1,256}}"
    r"|\\{1,16}+(?:u[dD][89abAB][0-9a-fA-F]{2}\\{1,16}u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[bfnrt])"
    r"|&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|nbsp|thinsp|e[nm]sp|[nm]dash|shy|zwn?j|commat);"
    r"|%(?:20|2[bB]|40(?=[A-Za-z]))"
)
_MAY_CONTAIN_PII = re.compile(r"[\d@\uff20&]")

_HASH_OR_UUID = re.compile(
    r"(?<![0-9a-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?:0x)?(?:[0-9a-f]{24,}|[0-9a-f]{16}))(?![0-9a-z])",
    re.IGNORECASE,
)
_IBAN_LIKE_HASH = re.compile(r"[a-f]{2}(?=[0-9a-f]{13})[0-9]+[a-f][0-9a-f]*\b", re.IGNORECASE)
_IPV6_FIRST_GROUP = re.compile(r"(?:[23][0-9a-f]{3}|f[cdf][0-9a-f]{2}|fe[89ab][0-9a-f]):", re.IGNORECASE)
_LOCAL_PART = re.compile(r"[\w.+%-]{1,64}")
_SUBSCRIPT = re.compile(r"[\w\])]\[|, ")
_LETTERS_AS_NUMBERS = {ord(letter): str(int(letter, 36)) for letter in ascii_letters}
_LUHN_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")


def mask_pii(text: str, kinds: Collection[str] | None = None) -> str:
    """Replace each occurrence of `kinds`, by default all, with a label such as `[email]`."""
    if len(text) <= _CHUNK_CHARS and not _MAY_CONTAIN_PII.search(text):
        return text
    normalized = _NormalizedText(text)
    unmasked, spans_by_kind = normalized.text, []
    for kind, detector in _DETECTORS:
        if (kinds is None or kind in kinds) and (spans := list(detector.iter_spans(unmasked))):
            spans_by_kind.append([(start, end, f"[{kind}]") for start, end in spans])
            unmasked = _replace_spans(unmasked, ((start, end, "\0" * (end - start)) for start, end in spans))
    locate = normalized.get_original_index
    return _replace_spans(text, ((locate(start), locate(end), label) for start, end, label in merge(*spans_by_kind)))


def _replace_spans(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    parts: list[str] = []
    position = 0
    for start, end, replacement in replacements:
        parts += text[position:start], replacement
        position = end
    return "".join([*parts, text[position:]])


def _search_in_chunks(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str] | None:
    for start in range(position, len(text), _CHUNK_CHARS):
        match = pattern.search(text, start, start + _CHUNK_CHARS + _OVERLAP_CHARS)
        if match and match.start() < start + _CHUNK_CHARS:
            return match
    return None


class _NormalizedText:
    """Text with ASCII digits, spaces and hyphens, decoded JSON, HTML and URL escapes, and no invisible characters."""

    def __init__(self, original: str) -> None:
        self._indexes, self._removed_counts = [0], [0]
        chunks = (original[start : start + _CHUNK_CHARS] for start in range(0, len(original), _CHUNK_CHARS))
        folded = original if original.isascii() else "".join(_fold_characters(chunk) for chunk in chunks)
        self.text = _replace_spans(folded, self._iter_decodings(folded))

    def get_original_index(self, index: int) -> int:
        return index + self._removed_counts[bisect_right(self._indexes, index) - 1]

    def _iter_decodings(self, text: str) -> Iterator[tuple[int, int, str]]:
        end = removed_count = 0
        while match := _search_in_chunks(_ENCODED_CHARACTER, text, end):
            (start, end), character = match.span(), _decode_character(match[0])
            removed_count += end - start - len(character)
            self._indexes.append(end - removed_count)
            self._removed_counts.append(removed_count)
            yield start, end, character


def _decode_character(token: str) -> str:
    if token[0] == "\\":  # JSON within JSON doubles the backslashes.
        token = json.loads('"\\' + "\\".join(filter(None, token.split("\\"))) + '"')
    elif token[0] == "&":
        token = html.unescape(token)
    elif token[0] == "%":
        token = chr(int(token[1:], 16))
    return _fold_characters(token).replace(_ZERO_WIDTH, "")


def _fold_characters(text: str) -> str:
    return text if text.isascii() else text.translate(_build_folding_table())


@cache
def _build_folding_table() -> dict[int, str]:
    """NFKC does not fit: it keeps dashes and most scripts' digits, and turns a footnote mark into a digit."""
    by_category = {"Zs": " ", "Pd": _DASH, "Cf": _ZERO_WIDTH, "Mn": _ZERO_WIDTH, "Me": _ZERO_WIDTH}
    table = {}
    for code in chain(range(0x80, 0x20000), range(0xE0000, 0xE01F0)):  # The other planes have none of these.
        if (category := unicodedata.category(chr(code))) == "Nd":
            table[code] = str(int(chr(code)))
        elif category in by_category:
            table[code] = by_category[category]
    full_width = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
    return table | full_width | dict.fromkeys(map(ord, _HYPHENS), "-")


class _Detector(NamedTuple):
    pattern: re.Pattern[str]
    get_span: Callable[[re.Match[str]], _Span | None] = re.Match.span
    """Return the span to mask for a match, or None for a false positive."""
    required_text: str = ""

    def iter_spans(self, text: str) -> Iterator[_Span]:
        position = previous_end = 0
        if self.required_text not in text:
            return
        while match := _search_in_chunks(self.pattern, text, position):
            position = match.start() + 1  # A false positive may overlap a true one, as a year before a card does.
            if span := self.get_span(match):
                yield max(span[0], previous_end), span[1]
                position = previous_end = span[1]


def _get_email_span(match: re.Match[str]) -> _Span | None:
    """Match the local part backwards from the `@`. Searching for it would rescan every long word."""
    at_index = match.start()
    local_part = _LOCAL_PART.match(match.string[max(at_index - 64, 0) : at_index][::-1])
    return (at_index - local_part.end(), match.end()) if local_part else None


def _is_inside_identifier(text: str, start: int, end: int) -> bool:
    """Return whether the span starts in a UUID, or in a longer hash or hex dump."""
    offset = max(start - 40, 0)
    return any(
        found.start() <= start - offset < found.end() and ("-" in found[0] or len(found[0]) > end - start)
        for found in _HASH_OR_UUID.finditer(text[offset : end + 40])
    )


def _get_card_span(match: re.Match[str]) -> _Span | None:
    for end in dict.fromkeys((match.end("number"), match.end())):  # A last group of 3 digits may be a CVV.
        digits = match.string[match.start() : end].encode("ascii", "ignore").translate(None, b" .-")
        checksum = sum(digits[::-2]) + sum(digits[-2::-2].translate(_LUHN_DOUBLED)) - ord("0") * len(digits)
        if checksum % 10 == 0 and not _is_inside_identifier(match.string, match.start(), end):
            return match.start(), end
    return None


def _get_iban_span(match: re.Match[str]) -> _Span | None:
    """Return the longest prefix that passes the mod 97 check: the match may include a following word."""
    if _IBAN_LIKE_HASH.match(match[0]):
        return None
    groups = match[0][4:].replace("-", " ").replace(_DASH, " ").split(" ")
    country_and_check = match[0][:4].translate(_LETTERS_AS_NUMBERS)
    span, end, length, number = None, match.start() + 3, 4, ""
    for group in groups:
        end, length, number = end + len(group) + 1, length + len(group), number + group.translate(_LETTERS_AS_NUMBERS)
        if length >= 15 and int(number + country_and_check) % 97 == 1:
            span = match.start(), end
    if span is None or sum(map(str.isdigit, match.string[span[0] : span[1]])) < 8:  # Prose has fewer digits.
        return None
    return None if _is_inside_identifier(match.string, *span) else span


def _get_ipv6_span(match: re.Match[str]) -> _Span | None:
    start, address = match.start(), match[0]
    if "::" not in address and not 7 <= address.count(":") <= 9 and "." not in address:
        return None
    if address.startswith(":") and not address.startswith("::"):
        start, address = start + 1, address[1:]
    if address.endswith(":") and not address.endswith("::"):
        address = address[:-1]
    if address.count(":") == 8 and "::" not in address:  # The last group is a port.
        address = address.rpartition(":")[0]
    groups = [group for group in address.split(":") if group]
    if address == "::1":
        is_plausible = not _SUBSCRIPT.match(match.string, max(start - 2, 0), start)
    elif len(groups) <= 2 and "." not in address:  # Most are slices, such as [1::2], or scopes, such as dead::beef.
        is_plausible = bool(_IPV6_FIRST_GROUP.match(address))
    else:  # Pairs of hex digits are a hardware address or a fingerprint.
        is_plausible = any(len(group) != 2 for group in groups)
    try:
        is_valid = is_plausible and socket.inet_pton(socket.AF_INET6, address)
    except OSError:
        return None
    return (start, start + len(address)) if is_valid else None


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """In `pattern`, `~` stands for a hyphen or a dash, within a character class."""
    return re.compile(pattern.replace("~", rf"\-{_DASH}"), re.ASCII | re.IGNORECASE)


_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}(?!\.?\d)"
_IPV6 = (
    r"(?<![0-9a-z])(?<!::)(?<!:[0-9a-f]{4}:)(?>(?:[0-9a-f]{0,4}:){2,10})"
    rf"(?:{_IPV4}|[0-9a-f]{{1,4}}+(?!\w)|(?<!::)|(?!\w))"
)
_IBAN = r"(?<![a-z0-9])[a-z]{2}\d{2}(?:[ ~]?[a-z0-9]{4}){2,7}(?:[ ~]?[a-z0-9]{1,3})?\b"
_CARD = (
    r"(?<!\d)(?P<number>[2-6]\d{3}(?:(?<!\d\.\d{4})\d{9,15}+|(?:[ .~]{1,3}\d{4}){3}|[ .~]\d{6}[ .~]\d{4,5}))"
    r"(?:[ ~]\d{3})?(?!\d)"
)
_NORTH_AMERICAN_PHONE = r"(?<!\d)(?<!\d-)(?:\(\d{3}\) ?\d{3}[ .~]|\d{3}[.~]\d{3}[.~])\d{4}(?!\d)"
_DETECTORS = [
    ("email", _Detector(re.compile(r"@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}"), _get_email_span, "@")),
    ("iban", _Detector(_compile_pattern(_IBAN), _get_iban_span)),
    ("card", _Detector(_compile_pattern(_CARD), _get_card_span)),
    ("ssn", _Detector(_compile_pattern(r"(?<!\d)(?<!\d-)\d{3}[~]\d{2}[~]\d{4}(?!-?\d)"))),
    ("phone", _Detector(_compile_pattern(rf"\+[1-9](?:[ ().~]{{0,2}}\d){{7,14}}|{_NORTH_AMERICAN_PHONE}"))),
    ("ip", _Detector(_compile_pattern(_IPV6), _get_ipv6_span, ":")),
    ("ip", _Detector(_compile_pattern(rf"(?<!\d)(?<!\d\.){_IPV4}"), required_text=".")),
]
