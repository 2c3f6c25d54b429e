"""The seam for whatever keeps data of its own under the cache's page numbers."""

from forerun.cache.portable import Bytes
from forerun.cache.table import PageNode, PageTable


class CacheObserver:
    """Hears what happens to the pages. This one does nothing."""

    whole_pages = False  # if set, prefixes are adopted in whole pages only

    def growing(self, size: int, count: int, layout: str) -> None:
        """A pool of `size` pages is about to add `count`. That may fail, and be tried again."""

    def copied(self, sources: list[int], targets: list[int]) -> None:
        """These slots were copied, pair by pair."""

    def sharing(self, node: PageNode) -> None:
        """That page is about to be copied from, though its owner may still be filling it."""

    def leaving(self, table: PageTable) -> None:
        """The table is about to give up its pages, or to adopt a prefix."""

    def checkpointed(self, table: PageTable, state: int) -> None:
        """That recurrent state is now a checkpoint of the table's text."""

    def resumed(self, table: PageTable, end: int) -> None:
        """The table has adopted a prefix that ends at this checkpoint or, with `whole_pages`, this page."""

    def read_page(self, node: PageNode, count: int) -> list[Bytes] | None:
        """Its own data for a page's first positions, to store with them. None if it has lost that."""
        return []

    def write_page(self, page: int, count: int, parts: list[Bytes]) -> None:
        """What `read_page` gave comes back, for that many positions or fewer."""

    def read_state(self, state: int) -> list[Bytes] | None:
        """As `read_page`, for a checkpoint."""
        return []

    def write_state(self, state: int, parts: list[Bytes]) -> None:
        """What `read_state` gave comes back."""
