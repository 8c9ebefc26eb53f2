"""The credentials that an agent knows, so that they can be kept out of everything it shows or stores."""

import json
import re
from functools import lru_cache

from pydantic.alias_generators import to_snake

REDACTED = "[redacted]"
# Replacing a placeholder such as "x" or "none" would garble ordinary text, and protect nothing.
MIN_SECRET_LENGTH = 6
MIN_EXPLICIT_SECRET_LENGTH = 4
# Servers that check no key document one made of such words: "ollama", "lm-studio", "sk-no-key-required".
_PLACEHOLDER = re.compile(
    r"(?:[-_. ]|ollama|lm|studio|vllm|llama|cpp|local(?:ai|host)?|sk|api|key|token|none|not?|needed|required"
    r"|(?:un)?used|ignored|empty|dummy|fake|placeholder|any(?:thing)?|x++){1,12}",
    re.IGNORECASE,
)
_PUNCTUATION = re.compile(r"[^A-Za-z0-9]")
_SECRET_NAME = re.compile(
    r"(key|token|secret|pass(wd|word|phrase)?|pwd|credential|cookie|signature|authorization|authentication"
    r"|(?<![a-z])(pat|sig|dsn|jwt|t?otp|o?auth|session)|sessionid|webhook(_url)?|connection_string)"
    r"s?(?![a-z])(?!_(file|path|dir|url|type|mode|method)$)"
)


def is_secret_name(name: str) -> bool:
    """Whether a header, variable or parameter of this name is likely to hold a credential."""
    return _SECRET_NAME.search(to_snake(name)) is not None


class SecretRedactor:
    def __init__(self) -> None:
        self._variants: dict[str, tuple[str, bool]] = {}
        """By encoded secret, the longest first: a substring of all its forms, and whether it must be a whole word."""

    def add(self, secret: str | None) -> None:
        """Register a likely credential, in each encoding that a service might echo."""
        if secret and _is_distinctive(secret):
            self._add_variants(secret, whole_word=False)

    def add_explicit(self, secret: str) -> None:
        """Register a value that was declared secret. One that `add` would skip is redacted as a whole word."""
        if len(secret) >= MIN_EXPLICIT_SECRET_LENGTH:
            self._add_variants(secret, whole_word=not _is_distinctive(secret))

    def copy(self) -> "SecretRedactor":
        redactor = SecretRedactor()
        redactor._variants = self._variants  # Replaced on each change, never mutated.
        return redactor

    def redact(self, text: str) -> str:
        for variant, (constant, whole_word) in self._variants.items():
            if constant in text:
                text = _compile_pattern(variant, whole_word).sub(REDACTED, text)
        return text

    def _add_variants(self, secret: str, *, whole_word: bool) -> None:
        if secret not in self._variants:
            escaped = json.dumps(secret)[1:-1]
            # The constant is ten times faster to search for than the pattern, which is rarely needed.
            variants = self._variants | {
                variant: (max(_PUNCTUATION.split(variant), key=len), whole_word)
                for variant in {secret, escaped, escaped.replace("/", "\\/")}
            }
            self._variants = {variant: variants[variant] for variant in sorted(variants, key=len, reverse=True)}


def _is_distinctive(secret: str) -> bool:
    return len(secret) >= MIN_SECRET_LENGTH and not _PLACEHOLDER.fullmatch(secret)


@lru_cache(maxsize=256)
def _compile_pattern(variant: str, whole_word: bool) -> re.Pattern[str]:
    """Servers differ in which punctuation they escape and in what case, and a URL inside a URL is escaped again."""

    def build_alternatives(match: re.Match[str]) -> str:
        options = " +" if match[0] == " " else match[0]
        escapes = ("".join(f"%(?:25)*(?i:{byte:02x})" for byte in option.encode()) for option in options)
        return f"(?:{'|'.join((*escapes, *map(re.escape, options)))})"

    pattern = _PUNCTUATION.sub(build_alternatives, variant)
    return re.compile(
        rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%\w\w)){pattern}(?![A-Za-z0-9])" if whole_word else pattern
    )
