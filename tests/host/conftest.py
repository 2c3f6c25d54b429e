import pytest
import tiny
from huggingface_hub import constants


@pytest.fixture(scope="session")
def tiny_gguf(tiny_folder, tmp_path_factory):
    return tiny.write_gguf(tiny_folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder with nothing yet in the hub's cache (hub), Ollama's store (ollama) or FORERUN_HOME (home)."""
    for name in ("hub", "ollama", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    return tmp_path
