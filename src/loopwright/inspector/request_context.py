"""The context that a handler receives, and the routes that run handlers on worker threads, off the event loop."""

from collections.abc import Callable
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from loopwright.core.errors import AgentError, ConfigError
from loopwright.inspector.project import AgentFile, Project, RunHistory, StoredRun
from loopwright.inspector.rendering import build_url, render_template

FormFields = ImmutableMultiDict[str, str]

MAX_FIELDS = 20_000
MAX_FORM_BYTES = 16_000_000
"""Enough for a run's largest input after percent-encoding."""


class ConflictError(ConfigError):
    """The form is based on an outdated version. The page then shows its elements that have `data-on-conflict`."""


class RequestContext:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.query = request.query_params
        self.build_url = partial(build_url, request)
        self.render_template = partial(render_template, request, context=self)
        self.project: Project = request.app.state.project
        self.project.reload_env_file()
        self.in_server: bool = request.app.state.in_server
        self.agent_files: list[AgentFile] = self.project.list_agent_files()
        self.history = RunHistory(self.project.list_storages(self.agent_files))

    def get_run(self) -> StoredRun:
        """Return the run named by the `id` and `agent` query parameters."""
        return self.history.get_run(self.query.get("id", ""), self.query.get("agent"))

    def get_agent_file(self, label: str | None = None) -> AgentFile:
        """Look up `label` among the project's listed files, so that no path from a request reaches the disk."""
        label = self.query.get("file") if label is None else label
        for file in self.agent_files:
            if file.label == label:
                return file
        raise ConfigError(f'This project has no agent file "{label}".')

    def build_run_url(self, run: StoredRun) -> str:
        return self.build_url("/run", id=run.record.id, agent=run.record.agent)


def create_page_route(path: str, handler: Callable[[RequestContext], Response]) -> Route:
    def endpoint(request: Request) -> Response:
        context = RequestContext(request)
        try:
            return handler(context)
        except (ConfigError, AgentError) as error:
            response = context.render_template("error.html", error=str(error))
            response.status_code = 404
            return response

    return Route(path, endpoint)


def create_action_route(path: str, handler: Callable[[RequestContext, FormFields], str]) -> Route:
    """Create a POST route. It responds with the URL to open next, or with an error to show beside the form."""

    def handle_form(request: Request, form: FormFields) -> Response:
        try:
            return JSONResponse({"redirect": handler(RequestContext(request), form)})
        except (ConfigError, AgentError) as error:
            return PlainTextResponse(str(error), 409 if isinstance(error, ConflictError) else 400)

    async def endpoint(request: Request) -> Response:
        fields = await request.form(max_files=0, max_fields=MAX_FIELDS, max_part_size=MAX_FORM_BYTES)
        form = FormFields([(name, str(value).replace("\r\n", "\n")) for name, value in fields.multi_items()])
        return await run_in_threadpool(handle_form, request, form)

    return Route(path, endpoint, methods=["POST"], max_body_size=MAX_FORM_BYTES)
