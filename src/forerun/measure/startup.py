"""How long a new process takes to load a model and give its first token. The process is this module."""

import json
import sys
from contextlib import closing
from time import perf_counter

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.arm import greedy
from forerun.measure.child import Child
from forerun.options import Options


def time_startup(model: str, options: Options, prompt: list[int]) -> tuple[float, float]:
    """Seconds in `LLM(...)`, and from before Python starts until the first token."""
    keywords = {name: value for name, value in vars(options).items() if not name.startswith("_")}
    started = perf_counter()
    with closing(Child("a new forerun process", [sys.executable, "-m", "forerun.measure.startup"])) as child:
        answer = child.ask(model=model, options=keywords, prompt=prompt)
        return answer["load_seconds"], perf_counter() - started


def _answer() -> None:
    question = json.loads(sys.stdin.readline())
    try:
        started = perf_counter()
        llm = LLM(question["model"], **question["options"])
        loaded = perf_counter()
        llm.generate(question["prompt"], greedy(1))
        print(json.dumps({"load_seconds": loaded - started}), flush=True)
    except ForerunError as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    _answer()
