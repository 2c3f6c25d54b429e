"""Bytes pass through stop strings and then a dialect's reader, as in the server, however they are cut."""

import json
from itertools import pairwise

import pytest
from chat.templates import dialect_of, spell
from stress.mutation import fuzz, mutated

from forerun.chat import CallArguments, CallEnd, Reader, Reasoning, Text, Tool
from forerun.chat.transcript import arguments_object
from forerun.engine.text import TextStream
from forerun.sampling.thinking import Thinking

ARGUMENTS = {"text": 'é "😀" \\ </parameter>\n', "count": 7, "more": {"a": [1.5, None, True]}}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"anyOf": [{"type": ["integer", "null"]}, {"enum": ["a", 1]}]},
        "more": {"$ref": "#/$defs/more"},
    },
    "allOf": [{"properties": {"text": {"const": "a"}}, "required": ["text"]}],
    "$defs": {"more": {"type": "object"}},
}
JUNK = [b"\xff", b"\xf0\x9f", b"\0", b'"', b"\\", b"\\ud800", b"{", b"}", b"[" * 2000, b"9" * 5000, b"1e999"]
JUNK += [b"<", b"\n", b"<think>", b"</think>", b"<tool_call>", b"</tool_call>", b"</parameter>\n<", b";"]


def output_of(dialect, random):
    calls = [("f", ARGUMENTS)] * random.randint(1, 2)
    data = (random.choice(["", "<think>Hm.</think>\n", "So é\n"]) + spell(dialect, *calls)).encode()
    for _ in range(random.choice([0, 1, 1, 2, 4])):
        at, other = random.randint(0, len(data)), random.randint(0, len(data))
        patch = random.choice([b"", data[other : other + 30], random.choice(JUNK), random.choice(JUNK)])
        data = data[:at] + patch + data[at + random.choice([0, 0, 1, 9]) :]
    return data


def heard(reader, stops, pieces, cut):
    """The reply, the stop, and the stream with each delta's text taken apart into characters."""
    stream, deltas = TextStream(stops), []
    for piece in pieces:
        if not stream.stopped:
            deltas += reader.feed(stream.push(piece))
    deltas += reader.feed(stream.flush()) + reader.close(cut)
    reply = reader.reply()
    complete = [delta.index for delta in deltas if isinstance(delta, CallEnd) and delta.complete]
    for index, call in zip(complete, reply.calls, strict=True):
        own = [delta.text for delta in deltas if isinstance(delta, CallArguments) and delta.index == index]
        assert "".join(own) == call.arguments
        assert json.dumps(arguments_object(call.arguments), allow_nan=False).startswith("{")
    texts = Text | Reasoning | CallArguments
    return (
        reply,
        stream.stop,
        [(type(x), y) for x in deltas for y in (x.text if isinstance(x, texts) else [x])],
    )


@pytest.mark.parametrize("dialect", ["hermes", "qwen-xml", "llama3", "gemma", "lfm2", "channels"])
@fuzz()
def test_a_damaged_call_under_any_schema_reads_the_same_however_it_is_cut(dialect, random):
    data, cut = output_of(dialect, random), random.random() < 0.3
    tools = [Tool("f", None, mutated(SCHEMA, random) if random.random() < 0.5 else SCHEMA)]
    text = data.decode(errors="replace")
    starts = random.choices(range(len(text)), k=random.choice([0, 0, 1, 3]))
    stops = [text[at : at + random.randint(1, 20)] + random.choice(["", "x"]) for at in starts]

    def read(edges):
        pieces = [data[a:b] for a, b in pairwise([0, *edges, len(data)])]
        return heard(Reader(dialect_of(dialect), tools, Thinking()), stops, pieces, cut)

    whole = read([])
    assert read(range(1, len(data))) == whole
    assert read(sorted(random.choices(range(len(data)), k=8))) == whole
