"""Finds the longest prefix of a text that the disk can give back, and the entries that make it up."""

from collections.abc import Iterator, Sequence, Set
from functools import cache
from typing import NamedTuple

from forerun.cache.disk.folder import DiskFolder
from forerun.cache.disk.names import STATE, beginnings, folders_of, name_of, sketch, suffix, unpacked_text
from forerun.cache.table import shared_length
from forerun.plan.shapes import PAGE, pages_for

_MOST_TRIED = 4  # entries that are opened to see how much of a page they share


class Found(NamedTuple):
    name: str
    kind: int
    page: int  # in the text
    length: int  # of the page's tokens that are wanted


class Needs(NamedTuple):
    """What a sequence must have, besides all earlier pages, to go on from some place."""

    reaches: Sequence[int]  # for each sliding-window group, this many pages before its own
    state: bool
    whole_pages: bool


class PrefixSearch:
    def __init__(self, disk: DiskFolder, key: str, text: list[int], needs: Needs, lost: Set[str]) -> None:
        """The `lost` entries could not be read before."""
        self._disk, self._text, self._needs, self._lost = disk, text, needs, lost
        self._folders = folders_of(key, text)
        self._files = cache(disk.files)
        self._best: dict[tuple[int, int], Found] = {}

    def run(self, held: int, ready: int) -> list[Found]:
        """In the order to restore them. Memory has `held` pages, and can go on from `ready` tokens."""
        chain: list[Found] = []
        for page in range(held, pages_for(len(self._text))):
            chain.append(self._longest(page, 0))
            if chain[-1].length < PAGE:
                break
        for end, state in self._ends(held * PAGE + sum(x.length for x in chain), ready):
            if (windows := self._windows(end)) is not None:
                found = [x for x in chain if x.page * PAGE < end] + windows + state
                # The page that is not whole goes last, since nothing holds it in memory.
                found.sort(key=lambda x: (x.page + 1) * PAGE > end)
                return [x._replace(length=min(end - x.page * PAGE, PAGE)) for x in found]
        return []

    def _ends(self, most: int, least: int) -> Iterator[tuple[int, list[Found]]]:
        """The places where a prefix may end, latest first, each with its recurrent state if it needs one."""
        for page in reversed(range(least // PAGE, pages_for(most))):
            start, folder = page * PAGE, self._folders[page]
            tokens = self._text[start : min(start + PAGE, most)]
            if self._needs.state:
                states = beginnings(folder, self._files(folder), tokens, STATE)
                for length, name in sorted(states.items(), reverse=True):
                    if start + length > least and name not in self._lost:
                        yield start + length, [Found(name, STATE, page, length)]
            elif start + len(tokens) > least and (len(tokens) == PAGE or not self._needs.whole_pages):
                yield start + len(tokens), []

    def _windows(self, end: int) -> list[Found] | None:
        found = []
        for kind, reach in enumerate(self._needs.reaches, 1):
            for page in reversed(range(max(end // PAGE - reach, 0), pages_for(end))):
                found.append(self._longest(page, kind))
                if found[-1].length < min(end - page * PAGE, PAGE):
                    return None
        return found[::-1]

    def _longest(self, page: int, kind: int) -> Found:
        """The entry that shares most with this page of the text. That may be nothing."""
        if (page, kind) not in self._best:
            folder, tokens = self._folders[page], self._text[page * PAGE : (page + 1) * PAGE]
            length, name = len(tokens), name_of(folder, tokens, kind)
            if name in self._lost or not self._disk.has(name):
                length, name = self._nearest(folder, tokens, kind)
            self._best[page, kind] = Found(name, kind, page, length)
        return self._best[page, kind]

    def _nearest(self, folder: str, tokens: list[int], kind: int) -> tuple[int, str]:
        letters, ending, best = sketch(tokens), suffix(kind), (0, "")
        files = [x for x in self._files(folder) if x.endswith(ending) and x[0] == letters[0]]
        hopes = sorted(((shared_length(x, letters), f"{folder}/{x}") for x in files), reverse=True)
        for hope, name in hopes[:_MOST_TRIED]:
            if hope > best[0] and name not in self._lost and (parts := self._disk.read(name)):
                best = max(best, (shared_length(unpacked_text(parts[0]), tokens), name))
        return best
