"""When a pending request expires. There is no timer: the time is checked whenever the run is resumed."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from loopwright.governance.approvals import PendingRequest, build_public_request
from loopwright.runtime.state import PrivateState


def compute_expiry(seconds: float) -> str:
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(timespec="milliseconds")


def record_expiry(private: PrivateState, request: PendingRequest, expires_at: str) -> None:
    """A request that is made again, after others were answered, keeps its first time."""
    private.expiry_times.setdefault(_get_key(request), expires_at)


def list_public_requests(private: PrivateState) -> list[dict[str, Any]]:
    """Return the pending requests as `result.pending` shows them."""
    times = [private.expiry_times.get(_get_key(request)) for request in private.pending]
    return [
        build_public_request(request) | ({"expires_at": time} if time else {})
        for request, time in zip(private.pending, times, strict=True)
    ]


def is_expired(public_request: Mapping[str, Any]) -> bool:
    expires_at = public_request.get("expires_at")
    return expires_at is not None and datetime.fromisoformat(expires_at) <= datetime.now(UTC)


def _get_key(request: PendingRequest) -> str:
    return f"{request['call_id']}|{request['about']}"
