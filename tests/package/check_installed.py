"""Uses the forerun of the Python that runs this, as a new user would. It needs no other package."""

import json
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from forerun import _native

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
FORERUN = Path(sysconfig.get_path("scripts")) / "forerun"
PLAYGROUND = Path(__file__).parents[2] / "src/forerun/server/playground"
X86, ARM = ("avx512vnni", "avxvnni", "avx512bw", "avx2", "portable"), ("i8mm", "neon", "portable")


def check_module():
    module = Path(_native.__file__)
    assert module.is_relative_to(sys.prefix), module
    # A set's name is linked in only with its tables, and this CPU may be unable to run them.
    for name in X86 if platform.machine() in ("x86_64", "AMD64") else ARM:
        assert f"{name}\0".encode() in module.read_bytes(), f"no {name} kernels"


def check_run(folder):
    command = [FORERUN, "run", MODEL, QUESTION, "--temperature", "0", "--max-tokens", "12"]
    answer = subprocess.check_output(command, cwd=folder, text=True)
    assert "Paris" in answer, answer


def check_server(folder):
    command = [FORERUN, "serve", MODEL, "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"http://127\.0\.0\.1:\d+", line):
                    return check_routes(found[0])
            raise AssertionError("the server ended before it listened")
        finally:
            server.terminate()


def check_routes(url):
    fetch = build_opener(ProxyHandler({})).open
    assert fetch(url).read() == (PLAYGROUND / "index.html").read_bytes()
    for file in PLAYGROUND.iterdir():
        if file.name != "index.html":
            assert fetch(f"{url}/playground/{file.name}").read() == file.read_bytes(), file.name
    # A schema starts the grammar's process, which must find the package too.
    schema = {"name": "capital", "schema": {"enum": ["Paris"]}}
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": QUESTION}],
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    headers = {"Content-Type": "application/json"}
    reply = json.load(fetch(Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)))
    assert json.loads(reply["choices"][0]["message"]["content"]) == "Paris", reply


if __name__ == "__main__":
    check_module()
    with tempfile.TemporaryDirectory() as elsewhere:
        check_run(elsewhere)
        check_server(elsewhere)
