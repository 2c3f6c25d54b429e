"""Brings a model from the Hugging Face hub into its cache."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from forerun.errors import ForerunError
from forerun.host.hub_models import HubModels, cached_spelling
from forerun.host.names import not_on_the_hub
from forerun.load import hub
from forerun.load.mmproj import fetch_mmproj
from forerun.models.locate import HUB_GGUF, HUB_NAME, check_gguf, required_files

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class PullProgress:
    """In Ollama's fields and words. A file's progress has them all, and a stage only its status."""

    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None
    file: str | None = None


def pull_from_hub(name: str, progress: Callable[[PullProgress], None], cancelled: Callable[[], bool]) -> Path:
    """The model's folder or file. One that forerun lacks is refused before its weights come."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    from forerun.load.hub_download import Blob, ResumingDownload  # every command imports this module

    blobs = set[Blob]()

    def report(blob: Blob, count: int) -> None:
        blobs.add(blob)
        digest = blob.path.name
        progress(PullProgress(f"pulling {digest[:12]}", f"sha256:{digest}", blob.size, count, blob.file))

    spelled = cached_spelling(name)
    tagged = HUB_GGUF.fullmatch(spelled)
    if not tagged and not (HUB_NAME.fullmatch(spelled) and "/" in spelled):
        raise not_on_the_hub(name)
    disable_progress_bars()
    progress(PullProgress("pulling manifest"))
    try:
        hub.repository_files(spelled.partition(":")[0])  # or the client would take the cache's in silence
    except hub.HubError:
        with suppress(ForerunError):
            if cached := HubModels().entry(spelled):
                _log.warning(
                    "the hub did not say whether it has a newer %s, so it stays as it is", cached.name
                )
                return Path(cached.source)
        raise
    check, download = partial(check_gguf, name=spelled), ResumingDownload(report, cancelled)
    if tagged:
        path = hub.fetch_gguf(tagged[1], tagged[2], check, download)
    else:
        path = hub.fetch(spelled, partial(required_files, name=spelled), check, download)
    if path.is_file():
        with suppress(hub.HubError):  # the model is here, and its first picture will ask again
            fetch_mmproj(path, download)
    for blob in blobs:
        if blob.is_copied and not any(x.is_symlink() for x in blob.path.parents[1].glob("snapshots/**/*")):
            blob.path.unlink(missing_ok=True)  # or it would take its room twice, and outlast `rm`
    return path
