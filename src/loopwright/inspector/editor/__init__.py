"""The agent editor. Start at routes.py."""
