"""The manual's examples run, its commands parse, its links lead somewhere, and it leaves nothing out."""

import json
import re
import runpy
import shlex
from collections import Counter
from dataclasses import fields
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import tiny
from markdown_it import MarkdownIt
from typer.core import TyperCommand
from vision import SMOLVLM, seeing_folder

from forerun import ForerunError, Output, Piece, Stats, cli
from forerun.cli.llama_flags import translate
from forerun.models.registry import architectures
from forerun.options import Options

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FOLLOWED = (ROOT / "README.md", ROOT / "docs/tutorial.md")  # test_tutorial.py runs their programs


@cache
def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(language, pages=PAGES):
    return [
        pytest.param(block.content, id=f"{page.name}:{block.map[0] + 1}")
        for page in pages
        for block in parsed(page)
        if block.type == "fence" and block.info == language
    ]


def commands(script):
    """The arguments of each `forerun ...` or `... -m forerun ...`, up to a pipe or a redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        for start in re.finditer(r"(?:^\s*(?:\w+=\S+ )*|[|&;] *|-m )forerun ", line):
            words = shlex.shlex(line[start.end() :], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(takewhile(lambda word: word.strip("|&;<>"), words))


def anchors(page):
    """As GitHub makes them from headings."""
    seen = Counter()
    for opening, heading in pairwise(parsed(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def resolves(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = (page.parent / unquote(address.path)).resolve() if address.path else page
    return target.exists() and (not address.fragment or address.fragment in anchors(target))


@pytest.mark.parametrize("code", blocks("python", [x for x in PAGES if x not in FOLLOWED]))
def test_an_example_runs_and_prints_something(code, capsys, tmp_path):
    if SMOLVLM in code:
        code = code.replace(SMOLVLM, str(seeing_folder(tmp_path)))
    exec(re.sub(r"HuggingFaceTB/[\w.-]+", tiny.REAL, code), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("text", blocks("json"))
def test_a_json_example_is_json(text):
    assert json.JSONDecoder().raw_decode(text)[0]


def test_commands_are_found_wherever_a_shell_would_find_them():
    script = "A=1 forerun info # x\ncat a | forerun run m 'a | b' >c\n"
    script += "torchrun \\\n -m forerun serve m &\ncd forerun x"
    assert list(commands(script)) == [["info"], ["run", "m", "a | b"], ["serve", "m"]]


@pytest.mark.parametrize("script", [x for x in blocks("sh") if any(commands(x.values[0]))])
def test_the_real_command_line_takes_each_command(script, monkeypatch):
    def check(command, context):
        for item in fields(Options):
            if (given := context.params.get(item.name)) is not None:
                item.metadata["spec"].check(item.name, given)

    monkeypatch.setattr(TyperCommand, "invoke", check)
    # The shell's own completion is installed as its flag is read.
    tried = [words for words in commands(script) if not words[0].endswith("-completion")]
    assert [words for words in tried if cli._dispatch(list(words))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    parts = [part for token in parsed(page) for part in token.children or ()]
    links = [link for part in parts if (link := part.attrGet("href") or part.attrGet("src"))]
    assert [link for link in links if not resolves(page, link)] == []


def test_every_page_that_the_code_names_exists():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("deploy/*"), ROOT / "Dockerfile"]
    named = {name for x in files for name in re.findall(r"docs/[\w-]+\.md", x.read_text(encoding="utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("treatment", ["is followed", "changes nothing", "is refused"])
def test_llama_servers_flags_are_treated_as_its_page_says(treatment):
    def treated(flag):
        try:
            _, notes = translate([flag, "f16" if flag.startswith("-ct") else "1"], ["--lora"])
        except ForerunError:
            return "is refused"
        return "changes nothing" if notes else "is followed"

    items = re.split(r"\n+- \*\*It |\n\n", (ROOT / "docs/llama-server.md").read_text(encoding="utf-8"))
    [item] = [x for x in items if x.startswith(treatment)]
    assert {treated(flag) for flag in re.findall(r"`(-[\w-]+)`", item)} == {treatment}


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run `python scripts/reference.py`"


@pytest.mark.parametrize("group", [Output, Piece, Stats], ids=lambda x: x.__name__)
def test_the_manual_names_every_field_of_a_result(group):
    text = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [x.name for x in fields(group) if x.name[0] != "_" and f"`{x.name}`" not in text] == []


def test_the_manual_names_every_family_that_generates():
    text = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    families = [x for x in architectures().values() if x.plan]
    names = {name for x in families for name in (x.model_type.removesuffix("_text"), *x.gguf)}
    assert {name for name in names if f"`{name}`" not in text} == {"gemma-embedding"}  # in retrieval.md
