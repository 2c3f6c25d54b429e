"""Whether a model can give back a number that was planted somewhere in a long text."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.load import Tokenizer
from forerun.measure.arm import greedy
from forerun.measure.quality.scoring import opening, plain_tokens
from forerun.measure.rounds import Finding, Progress

ANSWER_TOKENS = 10
_CLUE = "The secret number that opens the boathouse is"
_QUESTION = f"\n\nQuestion: What is the secret number that opens the boathouse?\nAnswer: {_CLUE}"
REACH = 40  # tokens that a fact may move back by, to follow the end of a sentence


@dataclass(frozen=True)
class Needle:
    prompt: list[int]
    position: int  # of the fact's first token
    number: str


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


def retrieve(sides: Mapping[str, Engine], needles: list[Needle], progress: Progress) -> list[Finding]:
    results: list[Finding] = []
    params = greedy(ANSWER_TOKENS, ignore_eos=False)
    for needle in reversed(needles):  # the latest place first, so that the others find their start cached
        progress(f"retrieval: {len(results)} of {len(needles)} facts asked for")
        replies: dict[str, Finding | None] = {"candidate": None, "baseline": None}
        for side, engine in sides.items():
            text = engine.generate(needle.prompt, params).text
            replies[side] = Finding(
                text=text, found=needle.number in re.findall(r"\d+", text.replace(",", ""))
            )
        results.append(
            Finding(length=len(needle.prompt), position=needle.position, number=needle.number, **replies)
        )
    return results[::-1]
