"""ChatGroq on our transport. A module of its own, so that only the provider in use is imported."""

from typing import Any

from langchain_core.messages import BaseMessage
from langchain_groq import ChatGroq

from loopwright.models.transport import TransportChatModel


class LoopwrightChatGroq(TransportChatModel, ChatGroq):
    @property
    def _default_params(self) -> dict[str, Any]:
        """Leave `n`, `service_tier` and whatever is unset to Groq's own defaults."""
        defaults = {"n": 1, "service_tier": "on_demand"}
        return {name: value for name, value in super()._default_params.items() if value != defaults.get(name)}

    def _build_stock_payload(self, messages: list[BaseMessage], **kwargs: Any) -> dict[str, Any]:
        message_dicts, params = self._create_message_dicts(messages, kwargs.pop("stop", None))
        return {**params, **kwargs, "messages": message_dicts}
