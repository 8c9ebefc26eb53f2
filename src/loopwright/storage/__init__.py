"""What outlives a run: its record and timeline, the write ledger, checkpoints and memory."""

from loopwright.storage.ledger import Claim
from loopwright.storage.locks import Lock
from loopwright.storage.memory import Turn
from loopwright.storage.runs import EventBatch, RunRecord, Status, Totals
from loopwright.storage.storage import Storage, open_storage

__all__ = ["Claim", "EventBatch", "Lock", "RunRecord", "Status", "Storage", "Totals", "Turn", "open_storage"]
