"""The models in the Hugging Face hub's cache that forerun can run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry, with_files
from forerun.host.files import check_runnable
from forerun.host.names import hub_spelling
from forerun.load import hub, hub_cache
from forerun.load.hub_gguf import ACCESSORY
from forerun.load.safetensors import shard_names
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
    """A checkpoint and each GGUF model of one repository go separately."""
    repository, _, tag = entry.name.partition(":")
    listing = hub_cache.gguf_listing(repository)
    if not tag:
        hub_cache.delete(repository, lambda file: not listing.offer() or not file.endswith(".gguf"))
        return
    [model] = listing.find(tag)
    files = {file for copy in listing.everything if copy.identity == model.identity for file in copy.files}
    if len(listing.offer()) == 1:  # an mmproj file goes with the last model
        files |= {file for x in listing.everything if ACCESSORY.search(x.name) for file in x.files}
    hub_cache.delete(repository, files.__contains__)


def remove_unfinished(repository: str, tag: str) -> bool:
    """Deletes what a pull that broke off has left, and says whether there was any."""
    if repository not in hub_cache.repositories():
        return False
    folders, partial_blobs = hub_cache.snapshots(repository), hub_cache.partial_blobs(repository)
    whole = {file for model in hub_cache.gguf_listing(repository).everything for file in model.files}
    files = {file for folder in folders for file in hub_cache.gguf_files(folder)} - whole
    with suppress(ForerunError):  # a checkpoint that forerun refuses is another program's
        if not tag and not hub.whole_snapshot(repository, partial(required_files, name=repository)):
            ours = (x for x in folders if (x / "config.json").exists())
            files |= {file for folder in ours for file in shard_names(folder) if (folder / file).exists()}
    for blob in partial_blobs:
        blob.unlink()
    if files or partial_blobs:
        hub_cache.delete(repository, files.__contains__)
    return bool(files or partial_blobs)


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
