"""Calls to chat models: requests, strict reading of replies, retries and prices. Start at model.py."""
