"""A multi-tenant support service around one Agent. docs/application.md walks through it."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, File, Form, HTTPException, UploadFile
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import format_sse_event
from pydantic_core import to_json

from loopwright import Agent, ConfigError, Event, Result, RunError

# A real service has an identity provider and a secret store in place of these two.
TENANTS_BY_API_KEY = {"key-acme": "acme", "key-globex": "globex"}
SHOP_TOKENS = {"acme": "shop-token-acme", "globex": "shop-token-globex"}

MAX_UPLOAD_BYTES = 10 * 1024 * 1024


async def get_secrets(user: str, variables: Mapping[str, Any]) -> dict[str, str]:
    return {"shop_token": SHOP_TOKENS[user]}


agent = Agent.from_file(Path(__file__).with_name("agent.yaml"), secrets_provider=get_secrets)
running_tasks: set[asyncio.Task[Result]] = set()


@asynccontextmanager
async def manage_agent(app: FastAPI) -> AsyncIterator[None]:
    async with agent:
        yield
        await asyncio.gather(*running_tasks, return_exceptions=True)


app = FastAPI(title="Support", lifespan=manage_agent)


async def authenticate_tenant(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if credentials.credentials not in TENANTS_BY_API_KEY:
        raise HTTPException(401, "The API key is invalid.")
    return TENANTS_BY_API_KEY[credentials.credentials]


Tenant = Annotated[str, Depends(authenticate_tenant)]


async def get_run_id(request_id: str, tenant: Tenant) -> str:
    """A run id is all that `aresume` needs, so the prefix is what keeps a tenant out of another's runs."""
    return f"{tenant}:{request_id}"


RunId = Annotated[str, Depends(get_run_id)]


@app.post("/requests/{request_id}")
async def start_request(
    run_id: RunId,
    tenant: Tenant,
    message: Annotated[str, Form()],
    files: Annotated[list[UploadFile], File(default_factory=list)],
) -> StreamingResponse:
    if sum(file.size or 0 for file in files) > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"The files exceed the limit of {MAX_UPLOAD_BYTES} bytes.")
    attachments = [
        {"type": "file", "filename": file.filename, "base64": b64encode(await file.read()).decode()} for file in files
    ]
    return await stream_run(partial(agent.arun, message, run_id=run_id, user=tenant, attachments=attachments))


@app.post("/requests/{request_id}/resume")
async def resume_request(
    run_id: RunId, decisions: Annotated[list[dict[str, Any]] | None, Body()] = None
) -> StreamingResponse:
    return await stream_run(partial(agent.aresume, run_id, decisions))


@app.get("/usage")
def get_usage(tenant: Tenant) -> dict[str, float | None]:
    return {"cost_usd": agent.get_usage(user=tenant).cost_usd}


async def stream_run(execute_run: Callable[..., Coroutine[Any, Any, Result]]) -> StreamingResponse:
    """Send a run's events as server-sent events. The run outlives a disconnect, which could interrupt a refund."""
    events: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(execute_run(on_event=events.put_nowait))
    running_tasks.add(task)
    task.add_done_callback(running_tasks.discard)
    task.add_done_callback(lambda _: events.put_nowait(None))

    first_event = await events.get()
    if first_event is None:  # It was refused, and the status line has not been sent yet.
        try:
            await task
        except (ConfigError, RunError) as error:
            raise HTTPException(422 if isinstance(error, ConfigError) else 409, str(error)) from None

    async def encode_events(event: Event | None) -> AsyncIterator[bytes]:
        while event:
            yield format_sse_event(event=event.type, data_str=to_json(event.to_dict()).decode())
            event = await events.get()
        if error := task.exception():
            yield format_sse_event(event="error", data_str=to_json({"detail": str(error)}).decode())

    return StreamingResponse(encode_events(first_event), media_type="text/event-stream")
