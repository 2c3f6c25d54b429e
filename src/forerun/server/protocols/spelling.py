"""How replies spell tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from forerun.load.tokenizer import Tokenizer
from forerun.server.endpoint import finite
from forerun.server.lazy_json import lazy_list
from forerun.server.parsing import Json
from forerun.server.request import PackedLogprob


def spell(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """The tokens' text, control tokens included."""
    return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")


def token_text(data: bytes) -> str:
    """Part of a character is spelled as OpenAI spells it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def logprob_entries(tokenizer: Tokenizer, logprobs: Sequence[PackedLogprob]) -> Any:
    """As OpenAI's chats and responses list them."""

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}

    return lazy_list(
        lambda x: entry(x.token_id, x.logprob) | {"top_logprobs": [entry(*top) for top in x.top]}, logprobs
    )
