"""The new process that `startup` launches for forerun. It answers as the peer's worker does."""

import json
import sys
from time import perf_counter
from typing import Any

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.arm import OwnArm, greedy
from forerun.measure.resident import holding


def _answer(**answer: Any) -> None:
    print(json.dumps(answer), flush=True)


def _serve() -> None:
    setup = json.loads(sys.stdin.readline())
    started = perf_counter()
    llm = LLM(setup["model"], **setup["options"])
    loaded, after_loading = perf_counter(), holding()
    llm.generate(setup["prompt"], greedy(1))
    seconds = {"load_seconds": loaded - started, "prompt_seconds": perf_counter() - loaded}
    _answer(**seconds, loaded=after_loading, held=holding())
    for line in sys.stdin:
        work, arm, runner = json.loads(line), OwnArm(llm), llm._runner
        arm.prefill(work["prefill"])
        arm.decode(setup["prompt"], work["steps"])
        _answer(held=holding(), cache_bytes=runner.cache.pool.size * runner.plan.cache.page_bytes)


if __name__ == "__main__":
    try:
        _serve()
    except ForerunError as error:
        _answer(error=str(error))
