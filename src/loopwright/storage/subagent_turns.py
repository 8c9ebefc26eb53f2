"""Which turns sub-agents added to their own memory during a key's runs, so that forgetting the key can erase them.

Run records hold the same links. They are copied here before `prune` deletes those records or `forget` erases them.
"""

from collections import defaultdict
from collections.abc import Sequence

from loopwright.storage.database import Database
from loopwright.storage.memory import Memory


class SubagentTurns:
    def __init__(self, database: Database, memory: Memory) -> None:
        self._database = database
        self._memory = memory

    def link_runs(self, condition: str, *parameters: object) -> None:
        """Link each run that meets `condition`, and has a memory key, to the turns of its descendants."""
        sql = (
            "WITH RECURSIVE tree (ancestor_thread, memory_thread, id) AS ("
            f"SELECT memory_thread, memory_thread, id FROM runs WHERE memory_thread IS NOT NULL AND {condition} UNION"
            " SELECT ancestor_thread, runs.memory_thread, runs.id FROM runs JOIN tree ON runs.parent_id = tree.id)"
            " INSERT INTO subagent_turns SELECT * FROM tree WHERE memory_thread <> ancestor_thread"
            " ON CONFLICT DO NOTHING"
        )
        with self._database.transaction():
            self._database.query(sql, *parameters)

    def find_run_ids(self, ancestor_threads: Sequence[str]) -> dict[str, set[str]]:
        """Return the ids of the runs that are linked to `ancestor_threads`, by the thread that has their turns."""
        sql = "SELECT memory_thread, run_id FROM subagent_turns WHERE ancestor_thread IN ({ids})"
        run_ids = defaultdict(set)
        for thread_id, run_id in self._database.query_ids(sql, ancestor_threads):
            run_ids[thread_id].add(run_id)
        return run_ids

    def delete_links(self, ancestor_threads: Sequence[str]) -> None:
        with self._database.transaction():
            self._database.query_ids("DELETE FROM subagent_turns WHERE ancestor_thread IN ({ids})", ancestor_threads)

    def delete_stale_links(self) -> None:
        """Delete the links to turns that have left their window. A thread that is absent may be in another storage."""
        for (thread_id,) in self._database.query("SELECT DISTINCT memory_thread FROM subagent_turns"):
            with self._database.transaction():
                if current_ids := set(self._memory.list_run_ids(thread_id)):
                    rows = self._database.query("SELECT run_id FROM subagent_turns WHERE memory_thread = ?", thread_id)
                    sql = "DELETE FROM subagent_turns WHERE memory_thread = ? AND run_id IN ({ids})"
                    self._database.query_ids(sql, [row[0] for row in rows if row[0] not in current_ids], thread_id)
