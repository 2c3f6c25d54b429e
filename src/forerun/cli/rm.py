"""`forerun rm`: deletes downloaded models."""

from typing import Annotated

import typer

from forerun.cli.flags import Config
from forerun.cli.terminal import note

_MODELS = typer.Argument(metavar="MODEL...", help="A name that `forerun list` shows.", show_default=False)


def rm(models: Annotated[list[str], _MODELS], *, config: Config = None) -> None:
    """Delete models from the Hugging Face hub's cache, which other programs share."""
    from forerun.host.catalog import Catalog

    catalog = Catalog(config)
    for name in models:
        note(f"deleted {catalog.remove(name)}")
