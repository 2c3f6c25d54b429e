"""Models by name, from the Hugging Face hub or its local cache."""

import glob
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from forerun.errors import ForerunError
from forerun.load.folder import MODELOPT, PROCESSOR_FILES
from forerun.load.gguf_file import architecture_in
from forerun.load.hub_cache import gguf_files, gguf_listing, main_snapshot, mark_absent
from forerun.load.hub_cache import snapshots as snapshots
from forerun.load.hub_gguf import DEFAULT_TYPE, GgufModel, RepoListing
from forerun.load.lora_notice import ADAPTER_CONFIG, refuse_lone_adapter
from forerun.load.safetensors import INDEX, shard_names
from forerun.load.sentence_files import MODULES, SENTENCE_FILES, may_lack_modules
from forerun.load.text import one_line

logger = logging.getLogger("forerun")

_GGUF_START = 1 << 14  # bytes
_REFUSALS = (401, 403, 404)
_OPTIONAL = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
    MODELOPT,
    INDEX,
)

# Given a repository, a revision and its files of weights, it caches them ahead of the hub's client.
# A fetch that is given one is a pull, which takes the hub's newest files even if the cache has older ones.
Prefetch = Callable[[str, str, Sequence[str]], None]


class HubError(ForerunError):
    """The hub did not serve what was asked for.

    It is `denied` if the hub said no, as for a gated or missing repository, so that asking again is no use.
    """

    def __init__(self, message: str, denied: bool = False) -> None:
        super().__init__(message)
        self.denied = denied


def cached(name: str, required: Callable[[Path], Sequence[str]]) -> Path:
    """As `fetch`, from the cache alone."""
    if found := _cached_folder(name, required) or _nearest_cached(name):
        return found
    raise HubError(f"{name} is not in the cache")


def cached_gguf(name: str, tag: str) -> Path:
    """As `fetch_gguf`, from the cache alone."""
    if found := _cached_gguf(name, tag, loosely=False) or _cached_gguf(name, tag, loosely=True):
        return found
    raise HubError(f"{name}:{tag} is not in the cache")


def fetch(
    name: str,
    required: Callable[[Path], Sequence[str]],
    check: Callable[[str], object],
    prefetch: Prefetch | None = None,
) -> Path:
    """The folder that holds a model, downloaded only if the cache lacks part of it.

    `required` is given the folder as soon as config.json is there. It lists the other files that the model
    cannot do without, its weights aside, or raises to refuse the model.

    If the repository has no checkpoint to load but has GGUF models, this is the file of the one nearest to
    the default type, and `check` is as in `fetch_gguf`.
    """
    try:
        return _fetch_folder(name, required, prefetch)
    except ForerunError as error:
        # A download that broke off is no reason to start another.
        if prefetch and isinstance(error, HubError):
            raise
        listing = None if isinstance(error, HubError) else _listing(name)
        file = _nearest_cached(name) if listing is None else _fetch_nearest(name, listing, check, prefetch)
        if file is None:
            raise
        return file


def _fetch_folder(name: str, required: Callable[[Path], Sequence[str]], prefetch: Prefetch | None) -> Path:
    folder = None if prefetch else _cached_folder(name, required)
    # Another program may have cached only what it needed. Nearly every model has this file, and nearly every
    # encoder its modules, so their absence is worth one question to the hub.
    if folder and (
        not required(folder) or ((folder / "tokenizer_config.json").exists() and not may_lack_modules(folder))
    ):
        return folder
    try:
        return _download(name, required, prefetch)
    except ForerunError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between the client's versions
        # An update that broke off has left the older snapshot whole.
        if not prefetch and main_snapshot(name) and (folder := folder or whole_snapshot(name, required)):
            return folder
        raise _failure(name, error) from error


def fetch_gguf(name: str, tag: str, check: Callable[[str], object], prefetch: Prefetch | None = None) -> Path:
    """The GGUF file of a type, or its first part. The hub is asked only if the cache lacks it.

    `check` is given the file's architecture before the download, and raises to refuse it.
    """
    if not prefetch and (file := _cached_gguf(name, tag, loosely=False)):
        return file
    from huggingface_hub import list_repo_files

    try:
        listing = RepoListing(list_repo_files(name))
        found = listing.find(tag) or listing.find(tag, loosely=True)
        if len(found) != 1:
            offer = f"it offers {', '.join(listing.offer())}" if listing.offer() else f"leave out :{tag}"
            count = len(found) or "no"
            raise HubError(f"{name} has {count} GGUF models of the type {tag}; {offer}", denied=True)
        return _download_gguf(name, tag, found[0], check, prefetch)
    except ForerunError:
        raise
    except Exception as error:  # as in `_fetch_folder`
        if not prefetch and (file := _cached_gguf(name, tag, loosely=True)):
            return file
        raise _failure(f"{name}:{tag}", error) from error


def repository_files(name: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(name)
    except Exception as error:  # as in `_fetch_folder`
        raise _failure(name, error) from error


def fetch_files(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """The folder that holds those of these files that the repository has."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*map(glob.escape, files)]))
    except Exception as error:  # as in `_fetch_folder`
        raise _failure(name, error) from error


def whole_snapshot(name: str, required: Callable[[Path], Sequence[str]]) -> Path | None:
    """The cached folder of a model, or an older one if the newest was only begun."""
    folders = filter(None, (main_snapshot(name), *snapshots(name)))
    return next((x for x in folders if _is_whole(x, required) and not may_lack_modules(x)), None)


def _listing(name: str) -> RepoListing | None:
    try:
        return RepoListing(repository_files(name))
    except HubError:
        return None


def _fetch_nearest(
    name: str, listing: RepoListing, check: Callable[[str], object], prefetch: Prefetch | None
) -> Path | None:
    if not (found := listing.nearest()):
        return None
    offer = ", ".join(listing.offer())
    if len(found) > 1:
        raise ForerunError(f"{name} has several GGUF models; name one, as in {name}:TYPE: {offer}")
    [model] = found
    tag = model.type or model.name
    others = f"; {name}:TYPE takes any of {offer}" if len(listing.offer()) > 1 else ""
    logger.warning("no type was named, so using %s:%s%s", name, tag, others)
    try:
        file = None if prefetch else _cached_gguf(name, model.name, loosely=False)
        return file or _download_gguf(name, tag, model, check, prefetch)
    except ForerunError:
        raise
    except Exception as error:  # as in `_fetch_folder`
        raise _failure(f"{name}:{tag}", error) from error


def _nearest_cached(name: str) -> Path | None:
    found = gguf_listing(name).nearest()
    if len(found) != 1 or not (file := _cached_gguf(name, found[0].name, loosely=False)):
        return None
    tag = found[0].type or found[0].name
    logger.warning(
        "no type was named, so using %s:%s, the nearest in the cache to %s", name, tag, DEFAULT_TYPE
    )
    return file


def _download_gguf(
    name: str, tag: str, model: GgufModel, check: Callable[[str], object], prefetch: Prefetch | None
) -> Path:
    from huggingface_hub import snapshot_download

    if architecture := _remote_architecture(name, model.files[0]):
        check(architecture)
    if prefetch:
        prefetch(name, "main", model.files)
    else:
        logger.info("downloading %s:%s", name, tag)
    return Path(snapshot_download(name, allow_patterns=[glob.escape(x) for x in model.files]), model.files[0])


def _remote_architecture(name: str, file: str) -> str | None:
    """From the file's first bytes. They are streamed, since a server may answer a range with all of it."""
    try:
        from huggingface_hub import HfFileSystem

        with HfFileSystem().open(f"{name}/{file}", block_size=0) as stream:
            return architecture_in(stream.read(_GGUF_START))
    except Exception:  # the download will name a fault that matters, and the file is checked after it
        return None


def _cached_gguf(name: str, tag: str, loosely: bool) -> Path | None:
    """A type lies in the snapshot that was newest at its download."""
    for folder in snapshots(name):
        if len(found := RepoListing(gguf_files(folder)).find(tag, loosely)) == 1:
            return folder / found[0].files[0]
    return None


def _cached_folder(name: str, required: Callable[[Path], Sequence[str]]) -> Path | None:
    folder = main_snapshot(name)
    return folder if folder and _is_whole(folder, required) else None


def _is_whole(folder: Path, required: Callable[[Path], Sequence[str]]) -> bool:
    if not (folder / "config.json").exists():
        return False
    return all((folder / file).exists() for file in (*required(folder), *shard_names(folder)))


def _download(name: str, required: Callable[[Path], Sequence[str]], prefetch: Prefetch | None) -> Path:
    from huggingface_hub import snapshot_download

    def require(files: Sequence[str]) -> None:
        if missing := [file for file in files if not (folder / file).exists()]:
            refuse_lone_adapter(folder, name)
            raise ForerunError(
                f"found no {missing[0]} for {name} on the hub; name a transformers checkpoint or GGUF models"
            )

    folder = Path(snapshot_download(name, allow_patterns=["config.json", ADAPTER_CONFIG, *SENTENCE_FILES]))
    require(["config.json"])
    if may_lack_modules(folder):
        mark_absent(folder, MODULES)
    files = required(folder)
    snapshot_download(name, revision=folder.name, allow_patterns=[*files, *_OPTIONAL])
    require(files)
    if (folder / MODELOPT).exists():
        required(folder)  # which may refuse its quantization
    # Weights come last, so a snapshot that has them has everything.
    shards = shard_names(folder)
    if not all((folder / shard).exists() for shard in shards):
        if prefetch:
            prefetch(name, folder.name, shards)
        else:
            logger.info("downloading %s", name)
        snapshot_download(name, revision=folder.name, allow_patterns=[glob.escape(shard) for shard in shards])
    require(shards)
    return folder


def _failure(name: str, error: Exception) -> HubError:
    from huggingface_hub import errors

    refusals = errors.RepositoryNotFoundError | errors.HFValidationError  # the first includes a gated one
    # The client reports some refusals as a file that the cache lacks, with the hub's answer as the cause.
    answers = (getattr(x, "response", None) for x in (error, error.__cause__))
    refused = any(getattr(answer, "status_code", None) in _REFUSALS for answer in answers)
    return HubError(_explain(name, error), denied=refused or isinstance(error, refusals))


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        fix = (
            "check the name (set HF_TOKEN if private)"
            if "/" in name
            else "give owner/repo, or a name that `forerun list` shows"
        )
        return f"{name} is neither a path here nor a model on the hub; {fix}"
    if constants.HF_HUB_OFFLINE:
        return f"{name} is not in the cache and HF_HUB_OFFLINE is set; unset it, or give a path"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = one_line(error.__cause__ or error)
        return (
            f"{name} is not in the cache and the hub did not serve it ({cause}); check the name and network"
        )
    return f"cannot download {name}: {one_line(error)}"
