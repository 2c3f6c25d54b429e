"""Models by name, from the Hugging Face hub or its local cache."""

import glob
import logging
from pathlib import Path

from forerun.errors import ForerunError
from forerun.load.safetensors import INDEX, shard_names
from forerun.load.text import one_line

logger = logging.getLogger("forerun")

_REQUIRED = ("config.json", "tokenizer.json")
_OPTIONAL = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)


def fetch(name: str) -> Path:
    """The folder that holds a model, downloaded only if the cache lacks part of it."""
    cached = _cached(name)
    # Another program may have cached only what it needed. Nearly every model has this file, so its
    # absence is worth one question to the hub.
    if cached and (cached / "tokenizer_config.json").exists():
        return cached
    try:
        return _download(name)
    except ForerunError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between the client's versions
        if cached:
            return cached
        raise ForerunError(_explain(name, error)) from error


def _cached(name: str) -> Path | None:
    """Reads the cache's documented layout, since importing the client's download code takes 0.3 s."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text("ascii").strip()
    except (OSError, ValueError):
        return None
    return folder if all((folder / file).exists() for file in (*_REQUIRED, *shard_names(folder))) else None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    # Weights come last, so a snapshot that has them has everything.
    folder = Path(snapshot_download(name, allow_patterns=[*_REQUIRED, *_OPTIONAL]))
    for file in _REQUIRED:
        if not (folder / file).exists():
            raise ForerunError(
                f"found no {file} for {name} on the hub; name a transformers checkpoint, "
                "or download a GGUF file and give its path"
            )
    shards = shard_names(folder)
    if not all((folder / shard).exists() for shard in shards):
        logger.info("downloading %s", name)
        snapshot_download(name, revision=folder.name, allow_patterns=[glob.escape(shard) for shard in shards])
    return folder


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a path here nor a model on the hub; check the name (set HF_TOKEN if private)"
        )
    if constants.HF_HUB_OFFLINE:
        return f"{name} is not in the cache and HF_HUB_OFFLINE is set; unset it, or give a path"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = one_line(error.__cause__ or error)
        return (
            f"{name} is not in the cache and the hub did not serve it ({cause}); check the name and network"
        )
    return f"cannot download {name}: {one_line(error)}"
