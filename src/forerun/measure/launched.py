"""The new process that `startup` launches for forerun. It answers as the peer's worker does."""

import json
import sys
from time import perf_counter
from typing import Any

from forerun.chat import Chat
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure.arm import OwnArm, greedy
from forerun.measure.internals import cache_bytes
from forerun.measure.resident import holding
from forerun.options import Options


def _answer(**answer: Any) -> None:
    print(json.dumps(answer), flush=True)


def _serve() -> None:
    setup = json.loads(sys.stdin.readline())
    started = perf_counter()
    engine = Engine(setup["model"], Options(**setup["options"]))
    _chat = Chat(engine)  # `LLM` makes and holds one, so it counts in the time and the memory
    loaded, after_loading = perf_counter(), holding()
    engine.generate(setup["prompt"], greedy(1))
    seconds = {"load_seconds": loaded - started, "prompt_seconds": perf_counter() - loaded}
    _answer(**seconds, loaded=after_loading, held=holding())
    for line in sys.stdin:
        engine.wait_for_draft()
        work, arm = json.loads(line), OwnArm(engine)
        arm.prefill(work["prefill"])
        arm.decode(setup["prompt"], work["steps"])
        _answer(held=holding(), cache_bytes=cache_bytes(engine))


if __name__ == "__main__":
    try:
        _serve()
    except ForerunError as error:
        _answer(error=str(error))
