"""The models in the Hugging Face hub's cache that forerun can run."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry, with_files
from forerun.host.files import check_runnable
from forerun.host.names import hub_spelling
from forerun.load import hub, hub_cache
from forerun.load.hub_gguf import GgufModel, RepoListing
from forerun.load.safetensors import shard_names
from forerun.load.sentence_files import may_lack_modules
from forerun.models.locate import required_files


class HubModels:
    def names(self) -> Iterator[str]:
        for repository in hub_cache.repositories():
            yield repository
            yield from (f"{repository}:{tag}" for tag in hub_cache.gguf_listing(repository).offer())

    def entry(self, name: str) -> ModelEntry | None:
        """With no tag, a repository's checkpoint, or else its GGUF model that is nearest to the default."""
        repository, _, tag = cached_spelling(name).partition(":")
        if repository not in hub_cache.repositories():
            return None
        if not tag:
            try:
                return _checkpoint(repository)
            except ForerunError:
                if not hub_cache.gguf_listing(repository).offer():
                    raise
        return _gguf(repository, tag)


def cached_spelling(name: str) -> str:
    """The hub's name, in the letter case under which the cache has it."""
    repository, colon, tag = hub_spelling(name).partition(":")
    alike = [x for x in hub_cache.repositories() if x.lower() == repository.lower()]
    return (repository if repository in alike or not alike else alike[0]) + colon + tag


def remove_from_hub(entry: ModelEntry) -> None:
    """The weights that forerun reads. A repository's other models and formats, such as ONNX, stay."""
    repository, _, tag = entry.name.partition(":")
    if tag:
        listing = hub_cache.gguf_listing(repository)
        [model] = listing.find(tag)
        files = {x for copy in listing.everything if copy.identity == model.identity for x in copy.files}
        if len(listing.offer()) == 1:  # an mmproj file goes with the last model
            files |= {file for x in listing.everything if "mmproj" in x.name.lower() for file in x.files}
    else:
        files = {file for folder in hub_cache.snapshots(repository) for file in _weights(folder, repository)}
    hub_cache.delete(repository, files.__contains__)


def remove_unfinished(repository: str, tag: str) -> bool:
    """Deletes what a pull of this name has left when it broke off, and says whether there was any."""
    if repository not in hub_cache.repositories():
        return False
    folders, blobs = hub_cache.snapshots(repository), hub_cache.partial_blobs(repository)
    whole = {file for model in hub_cache.gguf_listing(repository).everything for file in model.files}
    files = {file for folder in folders for file in hub_cache.gguf_files(folder)} - whole
    if tag:
        files = {file for file in files if _has_tag(file, tag)}
        blobs = {blob: file for blob, file in blobs.items() if _has_tag(file, tag)}
    for folder in (x for x in folders if not tag and (x / "config.json").exists()):
        # A pull fetches the weights last, so a folder that lacks anything else is another program's.
        if _lacks_only_weights(folder, repository):
            files |= {file for file in _weights(folder, repository) if (folder / file).exists()}
        else:
            blobs = {blob: file for blob, file in blobs.items() if file.endswith(".gguf")}
    if files or blobs:
        hub_cache.delete(repository, files.__contains__, blobs)
    return bool(files or blobs)


def _has_tag(file: str, tag: str) -> bool:
    """Whether the tag means the GGUF model of which this is a part."""
    return bool(RepoListing([GgufModel((file,)).name]).find(GgufModel((tag,)).name, loosely=True))


def _weights(folder: Path, name: str) -> list[str]:
    """Those of an encoder's dense layers too. A checkpoint that forerun refuses has none."""
    try:
        return [
            *shard_names(folder),
            *(x for x in required_files(folder, name) if x.endswith(".safetensors")),
        ]
    except ForerunError:
        return []


def _lacks_only_weights(folder: Path, name: str) -> bool:
    try:
        return all((folder / x).exists() for x in required_files(folder, name)) and not may_lack_modules(
            folder
        )
    except ForerunError:
        return False


def _checkpoint(repository: str) -> ModelEntry:
    folder = hub.whole_snapshot(repository, partial(required_files, name=repository))
    if folder is None:
        raise ForerunError(f"{repository} is only partly downloaded; run `forerun pull {repository}`")
    entry = ModelEntry(repository, str(folder), "hub")
    return with_files(entry, (folder / shard for shard in shard_names(folder)))


def _gguf(repository: str, tag: str) -> ModelEntry | None:
    listing = hub_cache.gguf_listing(repository)
    found = (listing.find(tag) or listing.find(tag, loosely=True)) if tag else listing.nearest()
    listed = [x for x in listing.offer() if len(found) == 1 and listing.find(x) == found]
    if not listed:
        return None
    name, files = f"{repository}:{listed[0]}", found[0].files
    for folder in hub_cache.snapshots(repository):
        if all((folder / file).exists() for file in files):
            check_runnable(folder / files[0], name)
            return with_files(ModelEntry(name, str(folder / files[0]), "hub"), (folder / x for x in files))
    return None
