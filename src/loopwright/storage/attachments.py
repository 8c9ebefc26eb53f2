"""The content of attachments, stored once for each run. It is deleted when the run is forgotten or pruned."""

from collections.abc import Mapping

from loopwright.storage.database import Database


class Attachments:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, run_id: str, contents: Mapping[str, bytes]) -> None:
        """`contents` is by digest. Nothing is stored for a run that has been forgotten."""
        with self._database.transaction():
            # The update locks the row, so that a concurrent `forget` deletes these rows or precedes this check.
            if self._database.query("UPDATE runs SET id = id WHERE id = ? AND NOT forgotten RETURNING id", run_id):
                for row in contents.items():
                    self._database.query(
                        "INSERT INTO attachments VALUES (?, ?, ?) ON CONFLICT DO NOTHING", run_id, *row
                    )

    def load(self, run_id: str, digest: str) -> bytes | None:
        rows = self._database.query("SELECT content FROM attachments WHERE run_id = ? AND digest = ?", run_id, digest)
        return bytes(rows[0][0]) if rows else None
