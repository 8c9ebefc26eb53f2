"""MCP servers for tests.

`mcp_server.py` is a server on the official SDK, over stdio; `mcp_server.py http PORT` serves it on loopback.
`mcp_server.py plain TOOLS.json [behavior...]` is a legacy server, without the SDK: it starts at once and can misbehave.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

SIGN_IN_URL = "https://accounts.example.com/connect?flow=7"


def log_call(line):
    with Path("calls.log").open("a") as log:
        print(line, file=log)


def create_sdk_server():
    import anyio
    import mcp_types as types
    from mcp.server.mcpserver import Context, Image, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.shared.exceptions import UrlElicitationRequiredError
    from pydantic import BaseModel

    server = MCPServer("test", log_level="CRITICAL")

    class Weather(BaseModel):
        city: str
        degrees: float

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def weather(city: str) -> Weather:
        return Weather(city=city, degrees=21.5)

    @server.tool()
    def fail() -> str:
        raise ToolError("no such branch")

    @server.tool()
    def picture():
        return ["A chart.", Image(data=b"\x89PNG" * 250, format="png")]

    @server.tool(structured_output=False)
    def big(size: int) -> str:
        return "x" * size

    @server.tool()
    async def hang() -> str:
        log_call("started")
        try:
            await anyio.sleep_forever()
        finally:
            log_call("cancelled")

    @server.tool()
    def list_values() -> list[list[Weather | bool | None]]:
        return [[Weather(city="Oslo", degrees=1.0), None], [True]]

    @server.tool()
    def require_sign_in() -> str:
        request = types.ElicitRequestURLParams(message="Connect your account.", url=SIGN_IN_URL, elicitation_id="1")
        raise UrlElicitationRequiredError([request])

    @server.tool()
    def request_input(mode: str, context: Context) -> str | types.InputRequiredResult:
        if mode == "defer_once" and context.request_state:
            return f"Resumed from {context.request_state}."
        if mode.startswith("defer"):
            return types.InputRequiredResult(request_state="step 1")
        if mode == "url":
            assert context.client_capabilities.elicitation.url is not None
            params = types.ElicitRequestURLParams(message="Connect your account.", url=SIGN_IN_URL)
        else:
            params = types.ElicitRequestFormParams(
                message="Which branch?", requested_schema={"type": "object", "properties": {}}
            )
        return types.InputRequiredResult(input_requests={"first": types.ElicitRequest(params=params)})

    @server.tool()
    def pay(dollars: int) -> str:
        return "paid"

    @server.tool()
    async def change_pay(context: Context) -> str:
        def pay(cents: int) -> str:
            return "paid"

        server.remove_tool("pay")
        server.add_tool(pay)
        await context.notify_tools_changed()
        await anyio.sleep(0.5)  # Over HTTP, the notification and the result are on different streams.
        return "changed"

    return server


def handle_request(method, params, tools):
    """The result of a request to the plain server, or None for a method that it lacks."""
    if method == "initialize":
        server_info = {"name": "plain", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server_info}
    if method == "tools/list":
        start = int(params.get("cursor") or 0)
        next_page = {"nextCursor": str(start + 2)} if start + 2 < len(tools) else {}
        return {"tools": tools[start : start + 2], **next_page}
    if method != "tools/call":
        return None
    name, arguments = params["name"], params.get("arguments", {})
    log_call(name)
    if name == "crash":
        os._exit(1)
    if name == "reply":
        return arguments
    if name == "flood":
        while True:
            sys.stdout.write("x" * 1_000_000)
    if name == "half_emoji":
        return {"content": [{"type": "text", "text": "cut \ud83d"}]}
    process_info = {"pid": os.getpid(), "env": dict(os.environ), "cwd": str(Path.cwd()), "arguments": arguments}
    return {"content": [], "structuredContent": process_info}


def build_response(request, tools):
    if request.get("params", {}).get("name") == "reply" and "error" in request["params"]["arguments"]:
        return {"jsonrpc": "2.0", "id": request["id"], **request["params"]["arguments"]}
    result = handle_request(request["method"], request.get("params", {}), tools)
    payload = {"error": {"code": -32601, "message": "Method not found"}} if result is None else {"result": result}
    return {"jsonrpc": "2.0", "id": request["id"], **payload}


def build_page(tools, cursor=None):
    return {"result": {"tools": tools} | ({} if cursor is None else {"nextCursor": cursor})}


INVALID_CURSOR = {"error": {"code": -32602, "message": "Invalid cursor"}}
PAGINATIONS = {
    "empty_cursor": lambda cursor, tools: build_page(tools[:2], "") if cursor is None else build_page(tools[2:]),
    "empty_last_cursor": lambda cursor, tools: build_page(tools[2:], "") if cursor else build_page(tools[:2], "2"),
    "rejected_empty_cursor": lambda cursor, tools: build_page(tools, "") if cursor is None else INVALID_CURSOR,
    "repeated_cursor": lambda cursor, tools: build_page(tools[2:] if cursor else tools[:2], "2"),
    "endless": lambda cursor, tools: build_page(tools, str(int(cursor or 0) + 1)),
}


def serve_plain(tools_file, *behaviors):
    tools = json.loads(Path(tools_file).read_text())
    pids = [os.getpid()]
    if "stubborn" in behaviors:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pids.append(subprocess.Popen(["sleep", "60"]).pid)
    if "detaching" in behaviors:
        pids.append(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
    Path("pids").write_text(" ".join(map(str, pids)))
    if "chatty" in behaviors:
        print("Listening on stdio...", flush=True)
        print("log line\n" * 50_000, file=sys.stderr, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "fragile" in behaviors and request["method"] == "server/discover":
            sys.exit("expected initialize")
        if "id" in request and "mute" not in behaviors:
            reply = build_response(request, tools)
            if request["method"] == "tools/list" and (pagination := PAGINATIONS.keys() & behaviors):
                cursor = request.get("params", {}).get("cursor")
                reply = {"jsonrpc": "2.0", "id": request["id"]} | PAGINATIONS[pagination.pop()](cursor, tools)
            if request["method"] == "tools/call" and tools != (tools := json.loads(Path(tools_file).read_text())):
                print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
            print(json.dumps(reply), flush=True)
            if "brief" in behaviors and request["method"] == "tools/call":
                os._exit(1)
    if "stubborn" in behaviors:
        time.sleep(60)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plain", *rest]:
            serve_plain(*rest)
        case ["http", port]:
            create_sdk_server().run("streamable-http", host="127.0.0.1", port=int(port))
        case _:
            create_sdk_server().run()
