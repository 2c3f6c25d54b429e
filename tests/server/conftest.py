import pytest
import tiny
from server.rig import HERMES, THINKING, Server, host_of_many

from forerun import LLM

_DRAFTING = {"threads": 1, "draft": "lookup", "draft_rows": 4}


@pytest.fixture(scope="session")
def server(tiny_folder):
    running = Server(LLM(tiny_folder, **_DRAFTING))
    yield running
    running.close()


@pytest.fixture
def serve(tiny_folder):
    servers = []

    def start(llm=None, **settings):
        llm = llm or (None if "host" in settings else LLM(tiny_folder, **_DRAFTING))
        servers.append(Server(llm, **settings))
        return servers[-1]

    yield start
    for running in servers:
        running.close()


@pytest.fixture
def serve_many(serve):
    """Takes the arguments of `host_of_many`."""
    return lambda models, **settings: serve(host=host_of_many(models, **settings))


@pytest.fixture(scope="session")
def roomy_folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


@pytest.fixture
def scripted(serve, roomy_folder):
    """Its template knows tools, and `say` gives it its answers."""
    return serve(LLM(roomy_folder, chat_template=HERMES, **_DRAFTING))


@pytest.fixture
def thinker(serve, roomy_folder):
    return serve(LLM(roomy_folder, chat_template=THINKING, **_DRAFTING))
