"""The keywords of `Agent` and `tool`, for type checkers. `make docs` writes this file from the settings."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from pydantic import SecretStr


class AgentKeywords(TypedDict, total=False):
    provider: str
    model: Any
    base_url: str | None
    api_key: str | SecretStr | None
    temperature: float | None
    max_output_tokens: int | None
    model_settings: Mapping[str, Any]
    fallback_models: Any
    instructions: str
    name: str
    title: str | None
    description: str | None
    input_field: Any
    connections: Mapping[str, Any]
    secrets_provider: Any
    tools: Any
    default_information_tools: Mapping[str, Mapping[str, Any]]
    ask_user: bool
    tool_search: Literal["auto"] | bool
    use_parallel_tool_calling: bool
    writes_wait_for_reads: bool
    max_observation_chars: int
    max_iterations: int
    iteration_ceiling: int
    warning_threshold_iteration: int | None
    warning_threshold_message: str | None
    memory_key: str | None
    memory_window: int
    memory_summary: bool
    storage: str | None
    show_steps_to_user: bool
    hide_step_details: bool
    final_output_prompt_tries: int
    custom_final_output_message: str
    disable_final_output_message: bool
    validator: Any
    enable_validator_tool: bool | None
    validate_output_tries: int
    budget: Mapping[str, Any]
    user_budget: Mapping[str, Any] | None
    capabilities: Iterable[str] | None
    policy: Mapping[str, Any]
    approval_notifier: Any
    guardrails: Mapping[str, Any]
    context_overrides: Iterable[str] | None
    middleware: Any


class ToolKeywords(TypedDict, total=False):
    name: str | None
    description: str | None
    parameter_descriptions: Mapping[str, str]
    progress_message: str | None
    side_effect: Literal["read", "write", "destructive"] | None
    timeout: float
    retries: int
    max_failures: int
    idempotent: bool
    restrictions: Mapping[str, Mapping[str, Any]]
    return_directly: bool
    require_usage: bool
    use_artifact_storage: bool
    capability: str | None
    untrusted: bool
    open_world: bool
    repeatable: bool
    multi_segment: Iterable[str]
    paginate: bool | Mapping[str, Any] | None
