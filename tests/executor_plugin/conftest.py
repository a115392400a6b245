import pytest
from executor_plugin.server import Server


@pytest.fixture
def server(tmp_path, warm_start):
    server = Server(tmp_path)
    yield server
    server.stop()
