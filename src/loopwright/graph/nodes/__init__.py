"""The nodes. Each takes the state and the runtime, and returns what it changed."""
