"""The first token of a new process, with and without its prompt in the disk cache.

Run as a module, this is that process.

Each round launches one with an empty cache, one that finds what the first left, and on Linux one for which
the system has dropped those files from memory. The cache is the benchmark's own, and is deleted afterwards.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from forerun.cache.disk.folder import cache_home
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import greedy, require_context
from forerun.measure.child import Child
from forerun.measure.passage import passage_tokens
from forerun.measure.report import Report, by_arm
from forerun.measure.rounds import Figure, Finding, Progress, Rounds
from forerun.measure.settings import RestartSettings
from forerun.options import Options

_COLD, _RESTART, _REBOOT = "empty cache", "restart", "restart, files not in memory"
_DECODED = 32
_FIGURES = ("first_token_seconds", "load_seconds", "tokens_per_second")


def run(model: str, options: Options, settings: RestartSettings, progress: Progress) -> Report:
    progress("loading")
    rounds = Rounds(settings.rounds, progress)
    with Engine(model, options) as engine:
        engine.wait_for_draft()
        require_context(settings.prefill_tokens + _DECODED + 1, engine.context, "lower --prefill-tokens")
        prompt = passage_tokens(engine.tokenizer, settings.prefill_tokens)
        ran = conditions.of_model(model, engine, rounds.count)
    keywords = {name: value for name, value in vars(options).items() if not name.startswith("_")}
    question = {"model": model, "options": keywords | {"disk_cache": "1000GB"}, "prompt": prompt}

    turns = []
    for number in range(1, rounds.count + 1):
        progress(f"restart: round {number} of {rounds.count}")
        turns.append(_round(question))
    arms = {
        name: Finding(**{key: Figure.of(turn[name][key] for turn in turns) for key in _FIGURES})
        for name in turns[0]
    }
    for name, found in arms.items():
        found.times_sooner = arms[_COLD].first_token_seconds.over(found.first_token_seconds)
        found.cached_tokens = min(turn[name]["cached_tokens"] for turn in turns)
    changed = [name for name in arms if any(turn[name]["bits"] != turn[_COLD]["bits"] for turn in turns)]

    size = turns[0][_COLD]["disk_bytes"]
    report = Report(
        conditions=ran, prompt_tokens=len(prompt), disk_bytes=size, same_bits=not changed, arms=arms
    )
    report.heading(ran)
    title = f"A new process and a prompt of {len(prompt)} tokens, which takes {size / 1e6:.1f} MB on disk"
    report.table(title, by_arm(arms))
    report.fail_if_changed("the disk cache changed an answer", changed)
    return report


def _round(question: dict[str, Any]) -> dict[str, dict[str, Any]]:
    with _new_home() as home:
        found = {name: _launch(home, question) for name in (_COLD, _RESTART)}
        files = [path for path in home.rglob("*") if path.is_file()]
        found[_COLD]["disk_bytes"] = sum(path.stat().st_size for path in files)
        if sys.platform == "linux":
            for path in files:
                with path.open("rb") as file:
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            found[_REBOOT] = _launch(home, question)
    return found


@contextmanager
def _new_home() -> Iterator[Path]:
    """On the real cache's disk, since the usual place for temporary files is often memory."""
    try:
        cache_home().mkdir(parents=True, exist_ok=True)
        made = TemporaryDirectory(prefix="bench-", dir=cache_home())
    except OSError as error:
        raise ForerunError(f"cannot write to {cache_home()} ({error.strerror}); set FORERUN_HOME") from error
    with made as home:
        yield Path(home)


def _launch(home: Path, question: dict[str, Any]) -> dict[str, Any]:
    with closing(Child("a new forerun process", [sys.executable, "-m", __name__])) as child:
        return child.ask(home=str(home), **question)


def _answer(home: str, model: str, options: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
    os.environ["FORERUN_HOME"] = home
    started = perf_counter()
    with Engine(model, Options(**options)) as engine:
        engine.wait_for_draft()
        loaded = perf_counter()
        output = engine.generate(prompt, replace(greedy(_DECODED + 1), logprobs=0))
    return {
        "first_token_seconds": output.stats.prefill_seconds,
        "load_seconds": loaded - started,
        "tokens_per_second": _DECODED / output.stats.decode_seconds,
        "cached_tokens": output.stats.cached_tokens,
        "bits": [(x.token_id, x.logprob.hex()) for x in output.logprobs or ()],
    }


if __name__ == "__main__":
    try:
        print(json.dumps(_answer(**json.loads(sys.stdin.readline()))), flush=True)
    except ForerunError as error:
        print(json.dumps({"error": str(error)}), flush=True)
