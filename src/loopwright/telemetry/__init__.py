"""Delivers events to listeners, OpenTelemetry and LangChain callbacks."""
