"""The README's and the tutorial's commands, run in order by a real shell, and their programs by Python.

SmolLM2-135M stands in for the larger model, answers are short and seeded, and the server takes a free port.
FORERUN_TEST_BIN names the `bin` folder of another installation to run them on.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import tiny
from markdown_it import MarkdownIt

from forerun.models import open_checkpoint

ROOT = Path(__file__).parent.parent
BIN = Path(os.environ.get("FORERUN_TEST_BIN") or Path(sys.executable).parent).absolute()
ADDRESS = "http://127.0.0.1:8080"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the commands are written for bash")


class Reader(ExitStack):
    """Follows a page from its top. A server runs until the end, as if in a second terminal."""

    def __init__(self, folder):
        super().__init__()
        open_checkpoint(tiny.REAL)  # downloads it, so that the commands need no network
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = "models--" + tiny.REAL.replace("/", "--")
        (folder / "hub").mkdir()
        (folder / "hub" / repository).symlink_to(Path(HF_HUB_CACHE, repository))
        self.folder, self.address = folder, ADDRESS
        self.environment = os.environ | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "1",
            "FORERUN_MAX_TOKENS": "12",
            "FORERUN_SEED": "1",
            "FORERUN_THREADS": "1",
            "FORERUN_PORT": "0",
            "no_proxy": "127.0.0.1",
        }

    def follow(self, page):
        """What each block printed, under its text. A server's entry is its front page."""
        printed = {}
        for block in MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8")):
            if block.type != "fence":
                continue
            text = re.sub(r"HuggingFaceTB/[\w.-]+", tiny.REAL, block.content).replace(ADDRESS, self.address)
            if block.info == "python":
                printed[block.content] = self.run("python", "-c", text)
            elif text.startswith("make demo"):
                printed[block.content] = self.demo()
            elif text.startswith("forerun serve"):
                printed[block.content] = self.serve(text)
            else:
                assert block.info == "sh"
                printed[block.content] = self.run("bash", "-euo", "pipefail", "-c", text)
        return printed

    def run(self, *command):
        """With no terminal, a chat takes its one message from standard input."""
        done = subprocess.run(
            command,
            input="Hello\n",
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
        return done.stdout

    def demo(self):
        """With no build. The block's other command, `make test`, is what runs this file."""
        small = (f"MODEL={tiny.REAL}", f"DRAFT={tiny.REAL}", "PROMPT=What is the capital of France?")
        return self.run("make", "-sC", ROOT, "--assume-old=.venv/.installed", "demo", f"BIN={BIN}", *small)

    def serve(self, text):
        command = ["bash", "-c", f"exec {text}"]
        server = self.enter_context(
            subprocess.Popen(
                command, cwd=self.folder, env=self.environment, stderr=subprocess.PIPE, text=True
            )
        )
        self.callback(server.send_signal, signal.SIGINT)
        ready = next((x for x in server.stderr if "serving " in x), "the server ended before it was ready")
        found = re.search(r"http://127\.0\.0\.1:(\d+)", ready)
        assert found, ready
        self.address, self.environment["FORERUN_PORT"] = found[0], found[1]
        return httpx.get(self.address, trust_env=False, timeout=60).raise_for_status().text


def after(printed, words):
    [text] = [text for block, text in printed.items() if words in block]
    return text


def test_the_readme_gives_an_answer_in_each_of_its_ways(tmp_path):
    with Reader(tmp_path) as reader:
        printed = reader.follow("README.md")
    assert after(printed, "make demo").count("Paris") >= 2
    assert "The same text at" in after(printed, "make demo")
    assert after(printed, "forerun run").strip()
    assert "<html" in after(printed, "forerun serve")
    assert "blue" in after(printed, "llm.stream")


def test_the_tutorial_does_what_it_says(tmp_path):
    with Reader(tmp_path) as reader:
        printed = reader.follow("docs/tutorial.md")
    assert all(text.strip() for text in printed.values())
    assert tiny.REAL in after(printed, "forerun list")

    both = re.sub(r"\x1b\[\d*m", "", after(printed, "--draft off"))
    assert both == 2 * both[: len(both) // 2]
    assert json.loads(after(printed, "--json-schema")) in ({"answer": "yes"}, {"answer": "no"})

    decode = json.JSONDecoder().raw_decode
    openai, end = decode(replies := after(printed, "curl"))
    ollama, end = decode(rest := replies[end:].lstrip())
    assert openai["choices"][0]["message"]["content"]
    assert ollama["response"]
    assert "tutor" in rest[end:]  # forerun ps
    assert re.search(r"\d+ of \d+ tokens were guessed", after(printed, "llm.chat"))
