"""ChatOpenAI on our transport. A module of its own, so that only the provider in use is imported."""

from typing import Any

from langchain_core.messages import BaseMessage
from langchain_openai import ChatOpenAI
from langchain_openai.chat_models.base import BaseChatOpenAI

from loopwright.models.transport import TransportChatModel


class LoopwrightChatOpenAI(TransportChatModel, ChatOpenAI):
    use_responses_api: bool | None = False
    http_socket_options: Any = ()

    def _build_stock_payload(self, messages: list[BaseMessage], **kwargs: Any) -> dict[str, Any]:
        # ChatOpenAI's override renames max_tokens and the system role in ways that only OpenAI's own host knows.
        return BaseChatOpenAI._get_request_payload(self, messages, **kwargs)
