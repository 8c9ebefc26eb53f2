"""Keeps the cycle collector from repeatedly traversing a large API description while it is parsed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For work that allocates many objects and no garbage."""
    if not gc.isenabled():  # The outer caller re-enables it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
