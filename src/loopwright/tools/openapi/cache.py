"""Caches large YAML files as JSON, which parses twenty times faster."""

import contextlib
import tempfile
from hashlib import sha256
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic_core import from_json, to_json

from loopwright.utils.documents import parse_document
from loopwright.utils.garbage_collection import pause_garbage_collection

CACHE_FORMAT_VERSION = 2  # Increment when the parser's output for the same bytes changes.
MIN_CACHED_BYTES = 32 * 1024
MAX_ENTRIES = 64


@pause_garbage_collection()
def parse_cached(data: bytes, name: str) -> Any:
    if len(data) < MIN_CACHED_BYTES or name.lower().endswith(".json") or data.startswith(b"{"):
        return parse_document(data, name, is_description=True)
    entry = user_cache_path("loopwright") / "openapi" / f"{sha256(data).hexdigest()}.{CACHE_FORMAT_VERSION}.json"
    with contextlib.suppress(OSError, ValueError):
        return from_json(entry.read_bytes())
    document = parse_document(data, name, is_description=True)
    with contextlib.suppress(OSError, ValueError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:  # Created with mode 0600.
            file.write(to_json(document))
        Path(file.name).replace(entry)
        for evicted in sorted(entry.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_ENTRIES]:
            evicted.unlink()
    return document
