"""Builders for small API descriptions, written to the test's working directory."""

import json
from pathlib import Path

from loopwright.settings.openapi import OpenAPISettings
from loopwright.tools.openapi import OpenAPIConnection
from loopwright.utils.secrets import SecretRedactor

TEXT = {"type": "string"}


def write_description(paths, version="3.0.3", **top):
    key = "swagger" if version == "2.0" else "openapi"
    Path("api.json").write_text(json.dumps({key: version, "paths": paths, **top}))


def write_operation(method="get", path="/things", *, version="3.0.3", top=None, **operation):
    """Write a description whose only operation is `op`."""
    write_description({path: {method: {"operationId": "op", **operation}}}, version, **(top or {}))


def parameter(name, location="query", schema=TEXT, **extra):
    return {"name": name, "in": location, "schema": schema, **extra}


def body(schema, media_type="application/json", required=True, **extra):
    return {"required": required, "content": {media_type: {"schema": schema, **extra}}}


def properties(**schemas):
    return {"type": "object", "properties": schemas}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def create_connection(openapi="api.json", secrets=None, **settings):
    settings = OpenAPISettings(openapi=openapi, **settings)
    return OpenAPIConnection(
        "api", settings, directory=Path.cwd(), root=Path.cwd(), secrets=secrets or SecretRedactor()
    )


def get_argument_names(connection):
    return list(connection.get_tool("op").parameters["properties"])
