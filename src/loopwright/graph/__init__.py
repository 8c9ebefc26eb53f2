"""The agent as a LangGraph StateGraph. Start at builder.py; docs/graph.md has a map."""
