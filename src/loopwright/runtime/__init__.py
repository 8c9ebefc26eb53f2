"""One run: its checkpointed state, and the context that cannot be checkpointed."""
