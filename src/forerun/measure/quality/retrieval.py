"""Whether a model can give back a number that was planted somewhere in a long text."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.load import Tokenizer
from forerun.measure.arm import greedy
from forerun.measure.quality.scoring import opening, plain_tokens

ANSWER_TOKENS = 10
_CLUE = "The secret number that opens the boathouse is"
_QUESTION = f"\n\nQuestion: What is the secret number that opens the boathouse?\nAnswer: {_CLUE}"
REACH = 40  # tokens that a fact may move back by, to follow the end of a sentence


@dataclass(frozen=True)
class Needle:
    prompt: list[int]
    position: int  # of the fact's first token
    number: str


@dataclass(frozen=True)
class Reply:
    text: str
    found: bool


@dataclass(frozen=True)
class Retrieval:
    length: int
    position: int
    number: str
    candidate: Reply
    baseline: Reply | None = None


def plant(tokenizer: Tokenizer, filler: list[int], length: int, places: int) -> list[Needle]:
    """Prompts of exactly `length` tokens, each with a number of its own."""
    start, question = opening(tokenizer), plain_tokens(tokenizer, _QUESTION)
    draw, needles = random.Random(length).random, []
    for place in range(places):
        number = str(10_000 + int(draw() * 90_000))
        fact = plain_tokens(tokenizer, f" {_CLUE} {number}.")
        room = length - len(start) - len(fact) - len(question)
        if room < 0:
            raise ForerunError(f"the fact and its question take {length - room} tokens; raise --retrieval")
        if room > len(filler):
            raise ForerunError(
                f"the text has {len(filler)} tokens, and --retrieval {length} needs {room}; "
                "give a longer one, or leave out --text"
            )
        cut = sentence_start(tokenizer, filler, room * place // (places - 1) if places > 1 else room // 2)
        prompt = start + filler[:cut] + fact + filler[cut:room] + question
        needles.append(Needle(prompt, len(start) + cut, number))
    return needles


def sentence_start(tokenizer: Tokenizer, tokens: list[int], near: int) -> int:
    earlier = range(near, max(near - REACH, 0), -1)
    return next((i for i in earlier if tokenizer.token_bytes(tokens[i - 1]).endswith((b".", b"\n"))), near)


def retrieve(
    sides: Mapping[str, LLM], needles: list[Needle], progress: Callable[[str], None]
) -> list[Retrieval]:
    results: list[Retrieval] = []
    params = greedy(ANSWER_TOKENS, ignore_eos=False)
    for needle in reversed(needles):  # the latest place first, so that the others find their start cached
        progress(f"retrieval: {len(results)} of {len(needles)} facts asked for")
        texts = [llm.generate(needle.prompt, params).text for llm in sides.values()]
        replies = [Reply(text, needle.number in re.findall(r"\d+", text.replace(",", ""))) for text in texts]
        results.append(Retrieval(len(needle.prompt), needle.position, needle.number, *replies))
    return results[::-1]
