"""The one generation loop, whose surface is `Engine`; and `Encoder`, which embeds and reranks."""

import os

from forerun.engine.encoder import Encoder
from forerun.engine.engine import Engine
from forerun.load import Checkpoint
from forerun.models import open_checkpoint
from forerun.options import Options

__all__ = ["Encoder", "Engine", "open_engine"]


def open_engine(model: str | os.PathLike[str] | Checkpoint, options: Options) -> Engine | Encoder:
    """Loads a model as what its files say that it is."""
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model)
    return Engine(checkpoint, options) if checkpoint.task == "generate" else Encoder(checkpoint, options)
