"""Features that wrap a run, a model call or a tool call. definition.py lists the built-in ones."""
