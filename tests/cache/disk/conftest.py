import gc
from functools import partial

import families
import pytest
import tiny


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    """The disk cache's folder, which is not there yet."""
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "disk-cache"


@pytest.fixture(autouse=True)
def _quick_closing(monkeypatch):
    """These tests close hundreds of engines, and each full collection would walk all of transformers."""
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 0))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid")
    return families.write(families.HYBRID, path, mtp=True, max_position_embeddings=1024)


@pytest.fixture(scope="session")
def sliding(tmp_path_factory):
    path = tmp_path_factory.mktemp("sliding")
    return families.write("gemma3_text", path, sliding_window=70, max_position_embeddings=1024)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Its heads can be quantized."""
    return tiny.write_folder(tmp_path_factory.mktemp("wide"), head_dim=32)


@pytest.fixture(params=["tiny_folder", "sliding", "hybrid"])
def model(request):
    return request.getfixturevalue(request.param)
