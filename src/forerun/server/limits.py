"""How much one request, and all of them together, may ask for."""

from dataclasses import dataclass

from forerun.options import QUEUE
from forerun.sampling.grammar import MAX_GRAMMAR
from forerun.server.errors import ApiError


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    body: int = 8 << 20  # bytes
    pictures: int = 64 << 20  # more bytes of a conversation's body, for pictures in base64
    large_bodies: int = 8  # that are over `body`, and are being read or prepared at once
    picture_hosts: tuple[str, ...] = ()  # that a picture's URL may name
    nesting: int = 64
    values: int = 1_000_000  # in one body's JSON
    n: int = 128
    answers: int = 256  # prompts times n
    stops: int = 64
    stop_length: int = 1024  # characters
    top_logprobs: int = 100
    echoed: int = 2_000_000  # log-probabilities of the prompts' tokens and their alternatives
    grammar: int = MAX_GRAMMAR  # characters of a schema, a regex or a grammar
    tools: int = 512
    inputs: int = 2048  # texts to embed, or documents to rerank
    queue: int = QUEUE  # answers waiting or running
    patience: float = 60  # seconds that a client may take to send its body, or may leave a reply unread


def at_most(count: int, limit: int, what: str, param: str | None = None) -> None:
    if count > limit:
        raise ApiError(400, f"{what} is {count}, and the limit is {limit}; send less", param, "over_limit")
