"""The fixture and the end-state check of the cases in config/evals."""

import re
from collections.abc import Iterator, Sequence

from loopwright import Result
from loopwright.demo.service import BackOffice
from loopwright.evals import Fixture


def fresh_service() -> Iterator[Fixture]:
    with BackOffice() as service:
        yield Fixture(env={"BACKOFFICE_URL": service.url, "BACKOFFICE_TOKEN": service.token}, state=service)


def end_state(
    result: Result, service: BackOffice, flagged: Sequence[str] = (), posted: Sequence[Sequence[str]] = ()
) -> None:
    """Assert that `service` has exactly these flags and messages. Each item of `posted` lists one message's regexes."""
    flagged_ids = sorted(flag["player_id"] for flag in service.flags)
    assert flagged_ids == sorted(flagged), f"the flagged players are {flagged_ids}, not {list(flagged)}."
    texts = [message["text"] for message in service.messages]
    assert len(texts) == len(posted), f"the channel holds {len(texts)} message(s), not {len(posted)}: {texts}"
    for text, patterns in zip(texts, posted, strict=True):
        missing_patterns = [pattern for pattern in patterns if not re.search(pattern, text, re.IGNORECASE)]
        assert not missing_patterns, f"the message {text!r} lacks {missing_patterns}."
