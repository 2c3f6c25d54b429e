"""A request's `options`: Ollama's name for its sampling fields and its context's size."""

import logging
from functools import lru_cache
from typing import ClassVar

from pydantic import AliasChoices, Field

from forerun.server.parsing import Refusals, aliased
from forerun.server.protocols.lacking import LACKING
from forerun.server.protocols.sampled import CHAT_ONLY, Sampled

_log = logging.getLogger("forerun.server")
# These say how to load a model or how to go faster, or Ollama itself no longer reads them.
_NO_EFFECT = {
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "draft_num_predict"),
    *("numa", "low_vram", "f16_kv", "logits_all", "vocab_only", "embedding_only", "num_gqa"),
    *("penalize_newline", "rope_frequency_base", "rope_frequency_scale"),
}
_MOST_WARNINGS = 4  # for one request


class OllamaOptions(Sampled):
    refused: ClassVar[Refusals] = CHAT_ONLY

    num_predict: int | None = aliased(
        None, "num_predict", "max_tokens", description="Most tokens to generate. 0 or less sets no limit."
    )
    num_ctx: int = Field(0, ge=0, description="The most tokens of a chat that the model is shown; 0 is all.")
    num_keep: int = Field(4, description="Tokens at the start of `context` that stay when it is shortened.")
    reasoning_effort: str | None = Field(None, description="Stands for `think`, as Open WebUI sends it.")

    def warn_of_unknown(self) -> None:
        """Ollama too only logs a name that it does not know, so programs send some that mean nothing."""
        for name in sorted(set(self.model_extra or ()) - OPTION_NAMES - _NO_EFFECT)[:_MOST_WARNINGS]:
            _warn_once(name[:80])


# All that are followed or refused, in every spelling.
OPTION_NAMES = {
    str(spelling)
    for name, field in OllamaOptions.model_fields.items()
    for spelling in (
        field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
    )
}.union(LACKING, CHAT_ONLY)


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    _log.warning("a request's options hold %a, which is no option; it has no effect", name)
