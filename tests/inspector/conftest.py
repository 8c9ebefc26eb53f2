import pytest
from starlette.testclient import TestClient

from loopwright.demo.service import BackOffice
from loopwright.inspector import create_app
from support.inspector import TOKEN, create_project, sign_in


@pytest.fixture
def service():
    with BackOffice() as service:
        yield service


@pytest.fixture
def file(project, provider, service, monkeypatch):
    return create_project(project, provider, service, monkeypatch)


@pytest.fixture
def anonymous_client(project, file):
    with TestClient(create_app(project, token=TOKEN), base_url="http://127.0.0.1:2025") as client:
        yield client


@pytest.fixture
def client(anonymous_client):
    return sign_in(anonymous_client)
