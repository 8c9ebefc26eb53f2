"""The write ledger: a write is claimed before it is sent, so that no crash or retry can send it twice unnoticed."""

from typing import NamedTuple

from loopwright.storage.database import Database
from loopwright.storage.serializer import pack_value, unpack_value


class Claim(NamedTuple):
    key: str
    tool: str
    outcome: str | None
    """JSON text. None while the write is in flight, or if its process crashed."""


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database

    def claim(self, run_id: str, key: str, tool: str) -> Claim | None:
        """Return None if the caller may make the write once this commits, and otherwise the earlier claim."""
        with self._database.transaction(durable=True):
            if self._database.query(
                "INSERT INTO claims VALUES (?, ?, (SELECT coalesce(max(position), -1) + 1 FROM claims"
                " WHERE run_id = ?), ?, NULL) ON CONFLICT DO NOTHING RETURNING key",
                *(run_id, key, run_id, tool),
            ):
                return None
            return next(claim for claim in self.list_claims(run_id) if claim.key == key)

    def complete_claim(self, run_id: str, key: str, outcome: str) -> None:
        packed = pack_value(outcome)
        with self._database.transaction():
            self._database.query("UPDATE claims SET outcome = ? WHERE run_id = ? AND key = ?", packed, run_id, key)

    def release_claim(self, run_id: str, key: str) -> None:
        """Delete the claim of a write that was not made. A finished claim stays."""
        with self._database.transaction():
            self._database.query("DELETE FROM claims WHERE run_id = ? AND key = ? AND outcome IS NULL", run_id, key)

    def list_claims(self, run_id: str) -> list[Claim]:
        """Return the run's claims, oldest first."""
        rows = self._database.query("SELECT key, tool, outcome FROM claims WHERE run_id = ? ORDER BY position", run_id)
        return [Claim(key, tool, None if outcome is None else unpack_value(outcome)) for key, tool, outcome in rows]
