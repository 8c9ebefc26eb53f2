"""Records the model responses of one eval case, and replays them with no model."""

from collections.abc import Iterator, Mapping
from os.path import commonprefix
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from loopwright.core.errors import ConfigError, ProviderError
from loopwright.core.model import CallOptions, ChatRequest, ModelResponse
from loopwright.core.result import Usage
from loopwright.evals.judging import Failure
from loopwright.evals.transcript import diff_lines, mask_env_values, render_request, unmask_env_values
from loopwright.models.model import Model
from loopwright.models.reading import create_response
from loopwright.settings.schema import AgentSettings
from loopwright.utils.documents import read_bytes
from loopwright.utils.messages import RawToolCall, create_ai_message, get_raw_tool_calls
from loopwright.utils.secrets import SecretRedactor

MAX_RECORDING_BYTES = 100_000_000
COPIED_FIELDS = ("model", "usage", "problem", "provider", "trimmed_result_count")
RECORD_AGAIN_HINT = "If the change is meant, record the case again."


class RecordedCall(BaseModel):
    id: str
    name: str
    arguments: str
    flaw: str | None = None


class RecordedReply(BaseModel):
    """A response without its provider fields. The field names are the file format."""

    text: str | None = None
    calls: list[RecordedCall] = []
    problem: str | None = None
    cut: bool = False
    model: str
    usage: Usage
    provider: str | None = None
    trimmed_result_count: int = 0

    @classmethod
    def from_response(cls, reply: ModelResponse, env: Mapping[str, str]) -> Self:
        calls = [
            RecordedCall(id=id, name=name, arguments=mask_env_values(arguments, env), flaw=reply.invalid_calls.get(id))
            for id, name, arguments in get_raw_tool_calls(reply.message)
        ]
        text = mask_env_values(str(reply.message.text), env) or None
        return cls(text=text, calls=calls, cut=reply.truncated, **{key: getattr(reply, key) for key in COPIED_FIELDS})

    def to_response(self, env: Mapping[str, str]) -> ModelResponse:
        calls = [RawToolCall(call.id, call.name, unmask_env_values(call.arguments, env)) for call in self.calls]
        message = create_ai_message(unmask_env_values(self.text or "", env), calls)
        invalid_calls = {call.id: call.flaw for call in self.calls if call.flaw}
        fields = {key: getattr(self, key) for key in COPIED_FIELDS}
        return create_response(message=message, truncated=self.cut, invalid_calls=invalid_calls, **fields)


class Exchange(BaseModel):
    agent: str
    repeats: int
    """The request starts with this many lines of the one before it, which are not written again."""
    request: list[str]
    reply: RecordedReply


class Recording(BaseModel):
    context_windows: dict[str, int | None]
    """By agent. It decides whether tools are listed or searched for."""
    exchanges: list[Exchange]

    @classmethod
    def read_file(cls, path: Path) -> Self:
        if not path.is_file():
            raise ConfigError(f"There is no recording {path}. Make it with --record.")
        try:
            return cls.model_validate_json(read_bytes(path, max_bytes=MAX_RECORDING_BYTES, file_kind="recording"))
        except ValidationError as error:
            raise ConfigError(f"{path} is not a recording ({error.errors()[0]['msg']}). Record it again.") from None

    def iter_requests(self) -> Iterator[list[str]]:
        lines: list[str] = []
        for exchange in self.exchanges:
            lines = lines[: exchange.repeats] + exchange.request
            yield lines


class ModelFactory:
    """Creates the models of one case. This base class creates the real ones."""

    def __call__(self, settings: AgentSettings, secrets: SecretRedactor) -> Model:
        return Model(settings, prices=settings.budget.prices, secrets=secrets)

    def finish(self) -> Failure | None:
        """Called once the case's runs have ended. A failure means that their outcome says nothing of the agent."""
        return None


class Recorder(ModelFactory):
    def __init__(self, path: Path, env: Mapping[str, str]) -> None:
        self._path, self.env = path, env
        self.recording = Recording(context_windows={}, exchanges=[])
        self.error_message: str | None = None
        self._previous_lines: list[str] = []

    def __call__(self, settings: AgentSettings, secrets: SecretRedactor) -> Model:
        return _RecordingModel(settings, secrets, self)

    def add_exchange(self, agent: str, lines: list[str], reply: ModelResponse) -> None:
        repeats = len(commonprefix([self._previous_lines, lines]))  # noqa: RUF071
        recorded = RecordedReply.from_response(reply, self.env)
        self.recording.exchanges.append(Exchange(agent=agent, repeats=repeats, request=lines[repeats:], reply=recorded))
        self._previous_lines = lines

    def finish(self) -> Failure | None:
        if self.error_message:
            return Failure("error", f"Not recorded, since a request got no reply. {self.error_message}")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(self.recording.model_dump_json(indent=1, exclude_defaults=True) + "\n", encoding="utf-8")
        return None


class Player(ModelFactory):
    def __init__(self, path: Path, env: Mapping[str, str]) -> None:
        self.env = env
        self.recording = Recording.read_file(path)
        self._requests = list(self.recording.iter_requests())
        self._unused = dict(enumerate(self.recording.exchanges))
        self._mismatch: Failure | None = None

    def __call__(self, settings: AgentSettings, secrets: SecretRedactor) -> Model:
        return _ReplayModel(settings, secrets, self)

    def find_response(self, agent: str, lines: list[str]) -> ModelResponse:
        """Match by content, since concurrent sub-agents may send their requests in any order."""
        candidates = [index for index, exchange in self._unused.items() if exchange.agent == agent]
        for index in candidates:
            if self._requests[index] == lines:
                return self._unused.pop(index).reply.to_response(self.env)
        self._mismatch = self._mismatch or self._describe_mismatch(agent, lines, candidates)
        raise ProviderError("The request is not in the recording.")

    def finish(self) -> Failure | None:
        if self._mismatch or not self._unused:
            return self._mismatch
        index, exchange = next(iter(self._unused.items()))
        return Failure(
            "error", f"Request {index + 1} of the recording, by {exchange.agent}, was not made. {RECORD_AGAIN_HINT}"
        )

    def _describe_mismatch(self, agent: str, lines: list[str], candidates: list[int]) -> Failure:
        if not candidates:
            message = f"{agent} made a request beyond those in the recording. {RECORD_AGAIN_HINT}"
            return Failure("error", message, diff_lines([], lines[-1:]))
        nearest = min(candidates, key=lambda index: len(set(self._requests[index]) ^ set(lines)))
        message = f"Request {nearest + 1}, by {agent}, has changed (- recorded, + now). {RECORD_AGAIN_HINT}"
        return Failure("error", message, diff_lines(self._requests[nearest], lines))


class _RecordingModel(Model):
    def __init__(self, settings: AgentSettings, secrets: SecretRedactor, recorder: Recorder) -> None:
        super().__init__(settings, prices=settings.budget.prices, secrets=secrets)
        self._agent, self._recorder = settings.name, recorder

    async def generate_response(self, request: ChatRequest, options: CallOptions) -> ModelResponse:
        recorder = self._recorder
        recorder.recording.context_windows.setdefault(self._agent, self.context_window)
        try:
            reply = await super().generate_response(request, options)
        except BaseException as error:
            recorder.error_message = str(error) or "The run ended while it waited."
            raise
        recorder.add_exchange(self._agent, render_request(request, self.name, recorder.env), reply)
        return reply


class _ReplayModel(Model):
    def __init__(self, settings: AgentSettings, secrets: SecretRedactor, player: Player) -> None:
        super().__init__(settings, prices=settings.budget.prices, secrets=secrets)
        self._agent, self._player = settings.name, player

    @property
    def context_window(self) -> int | None:
        return self._player.recording.context_windows.get(self._agent)

    async def ensure_ready(self) -> None:
        """There is no key to check, and no model to start."""

    async def generate_response(self, request: ChatRequest, options: CallOptions) -> ModelResponse:
        return self._player.find_response(self._agent, render_request(request, self.name, self._player.env))
