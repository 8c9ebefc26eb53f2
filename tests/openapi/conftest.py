import pytest

from support.http_api import MockAPI
from support.one_call import observe_call


@pytest.fixture
def api():
    with MockAPI() as server:
        yield server


@pytest.fixture
def other_host():
    with MockAPI() as server:
        yield server


@pytest.fixture
def call_operation(api):
    """Return a function that makes an agent call `op` of api.json, and returns the tool message's content."""

    def call_operation(arguments=None, *, entry=None, **connection):
        connections = {"api": {"openapi": "api.json", "base_url": api.url, **connection}}
        tool = {"use": "api.op", "retries": 0, **(entry or {})}
        return observe_call(tool, arguments, name="api_op", connections=connections)

    return call_operation


@pytest.fixture
def capture_request(api, call_operation):
    """Like `call_operation`, but the function returns the single request that the API received."""

    def capture_request(arguments=None, **settings):
        api.requests.clear()
        observation = call_operation(arguments, **settings)
        assert len(api.requests) == 1, observation
        return api.requests[0]

    return capture_request
