"""The Markdown that the playground is given."""

import json
import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.server.protocols.page.markdown import blocks

ROUTE = "/playground/markdown"


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node.get("children", ()))


def places(text):
    return [(x["text"], x.get("at")) for x in walk(blocks(text)) if "text" in x]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a **a** a", [("a ", 0), ("a", 4), (" a", 7)]),
        ("🦙 `x`\r\n\r\n# y", [("🦙 ", 0), ("x", 4), ("y", 12)]),  # as JavaScript counts
        ("```py\npy\n\n  b\n```", [("py", 6), ("\n", None), ("\n", None), ("  b", 10)]),
        ("> - a\\_b &amp;", [("a", 4), ("_", 6), ("b ", 7), ("&", None)]),
        ("a|a\n-|-\nb|b", [("a", 0), ("a", 2), ("b", 8), ("b", 10)]),
        ("1. 1", [("1", None)]),  # a search alone cannot tell which
    ],
)
def test_text_knows_its_place_in_the_source(text, expected):
    assert places(text) == expected


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"*_`>-#|\\[]~ \t\n\r🦙", "```", "1. ", "\n\n", "](http://a)", None, None])))
def test_a_place_is_never_wrong(parts):
    text = "".join(chr(0x4E00 + i) if part is None else part for i, part in enumerate(parts))
    source = text.encode("utf-16-le")
    located = [(leaf.encode("utf-16-le"), 2 * at) for leaf, at in places(text) if at is not None]
    assert all(source.startswith(leaf, at) for leaf, at in located)
    assert [at for _, at in located] == sorted({at for _, at in located})
    assert all("from" in block for block in blocks(text))


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <b>b</b>",
        "[a](javascript:alert(1)) <javascript:alert(1)> [a](JaVa&#x53;cript:1)",
        "[a](data:text/html,x) [a](file:///x) [a](/metrics) [a](//page.test)",
        "[1]: https://page.test/source",
    ],
)
def test_html_and_links_that_are_not_for_the_web_stay_text(text):
    (block,) = blocks(text)
    assert {x.get("tag") for x in walk([block])} == {"p", None}
    assert "".join(leaf for leaf, _ in places(text)) == text.replace("&#x53;", "S")


def test_a_picture_is_only_a_link():
    (block,) = blocks("![cat](https://page.test/cat.png)")
    assert [(x.get("tag"), x.get("href")) for x in walk(block["children"]) if "tag" in x] == [
        ("a", "https://page.test/cat.png")
    ]


def test_deep_nesting_keeps_its_text_in_a_shallow_tree():
    text = "*" * 3000 + "a" + "*" * 3000
    assert places(text) == [("a", 3000)]
    assert json.dumps(blocks(text)).count("tag") < 30


@pytest.mark.parametrize(
    "text",
    [
        ">" * 40 + " deep\n\nafter",
        "".join(f"{'  ' * i}- item{i}\n" for i in range(20)) + "\nafter",
        "| a | b |\n|-|-|\n| `c | d` | e |\n| f | g\\|h |\n| i |",
        "> a|b\n> -|-\n> c||d|e",
        "```py print(a)\n```",
    ],
    ids=["deep quotes", "deep lists", "a bar in a cell's code", "a wide row", "code on a fence's line"],
)
def test_no_word_is_dropped(text):
    shown = " ".join(x.get("text") or x.get("language", "") for x in walk(blocks(text)))
    assert re.findall(r"\w+", shown) == re.findall(r"\w+", text)


def test_a_product_keeps_its_stars_and_emphasis_still_works():
    text = "2*3*4, x**2 + y**2, (a+b)*(c+d)*e"
    assert "".join(leaf for leaf, _ in places(text)) == text
    marked = [
        x["children"][0]["text"] for x in walk(blocks("**A**nd *b*, 是**c**的")[0]["children"]) if "tag" in x
    ]
    assert marked == ["A", "b", "c"]


def test_a_small_text_cannot_make_a_vast_table():
    assert [x["tag"] for x in blocks("|a" * 250 + "\n" + "|-" * 250 + "\n" + "b\n" * 250)] == ["p"]


def test_the_route_has_a_limit_and_logs_only_failures(server, caplog):
    with caplog.at_level(logging.INFO, "forerun.server"):
        assert server.http.post(ROUTE, json={"text": "a" * 50_000}).json()["blocks"][0]["tag"] == "p"
        refused = server.http.post(ROUTE, json={"text": "a" * 50_001})
        server.http.get("/health")  # by now the last line is written
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "over_limit")
    assert ["400" in line for line in caplog.messages if ROUTE in line] == [True]
