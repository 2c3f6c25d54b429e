"""Ollama's rules for a model's name, which hold for every model on the list."""

import re

from forerun.errors import ForerunError

_IMPLIED = re.compile(r"^(https?://)?(registry\.ollama\.ai/)?(library/)?|:latest$", re.I)
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/", re.I)


def key_of(name: str) -> str:
    """The same for all spellings of one name: llama3.2, Llama3.2:latest and library/llama3.2."""
    return _HUB_HOST.sub("hf.co/", _IMPLIED.sub("", name)).lower()


def hub_spelling(name: str) -> str:
    """owner/repo:TAG, also from Ollama's hf.co/owner/repo:TAG."""
    return _HUB_HOST.sub("", _IMPLIED.sub("", name))


def not_on_the_hub(name: str) -> ForerunError:
    return ForerunError(
        f"{name!r:.200} is not on this machine, and forerun pulls only from the Hugging Face hub, not from "
        "Ollama's registry; pull the same model by its name there, as in owner/repo or owner/repo:Q4_K_M, "
        "or fetch it with `ollama pull`, after which forerun finds it"
    )
