"""Decisions that name their requests, as every pause after a run's first needs."""


def decide_all(paused, decision_type="approve", **fields):
    return [{"type": decision_type, "id": request["id"], **fields} for request in paused.pending]
