import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny
from engine.rig import bits, core_of
from server.rig import HERMES, wait_for

from forerun import LLM, ForerunError, SamplingParams
from forerun.errors import ContextOverflowError
from forerun.load import Tokenizer

HI = [{"role": "user", "content": "Hi"}]
SHORT = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=0)
LONG = replace(SHORT, max_tokens=None)


async def gathered(pieces):
    return [piece async for piece in pieces]


class Gate:
    """Counts the engine's steps, and holds its third until it is opened."""

    def __init__(self, llm):
        self.steps, self.reached, self.opened = 0, threading.Event(), threading.Event()
        self._engine, backend = llm._engine, core_of(llm).runner.backend
        run = backend.run

        def gated(batch):
            self.steps += 1
            if self.steps == 3:
                self.reached.set()
                assert self.opened.wait(60)
            return run(batch)

        backend.run = gated

    async def arrival(self):
        while not self.reached.is_set():
            await asyncio.sleep(0.001)

    def steps_in_all(self):
        self.opened.set()
        wait_for(lambda: not self._engine.status().running)
        return self.steps


def test_each_coroutine_gives_what_its_blocking_twin_does(tiny_folder):
    llm = LLM(tiny_folder, chat_template=HERMES, threads=1, draft="off")
    calling = {"tools": [{"name": "clock"}], "tool_choice": "clock"}
    params = SamplingParams(seed=1, max_tokens=100)

    async def main():
        return await asyncio.gather(
            llm.agenerate("a", SHORT),
            llm.achat(HI, params, **calling),
            gathered(llm.astream("a", SHORT)),
            gathered(llm.astream(HI, params, **calling)),
            llm.agenerate("a", SamplingParams(max_tokens=0)),
        )

    plain, chatted, pieces, called, empty = asyncio.run(main())
    assert bits(plain) == bits(pieces[-1].output) == bits(llm.generate("a", SHORT))
    assert [x.text for x in pieces] == [x.text for x in llm.stream("a", SHORT)]
    [call] = llm.chat(HI, params, **calling).tool_calls
    assert chatted.tool_calls == [x for piece in called for x in piece.tool_calls] == [call]
    assert empty.token_ids == []


@pytest.mark.parametrize(
    "work",
    [
        lambda llm: llm.agenerate("a", LONG),
        lambda llm: llm.agenerate("1" * 900, LONG),  # still in its prompt
        lambda llm: llm.achat(HI, LONG),
        lambda llm: gathered(llm.astream(HI, LONG)),
    ],
)
def test_cancelling_a_task_stops_the_engine_within_a_step(llm, work, caplog):
    gate = Gate(llm)

    async def main():
        task = asyncio.create_task(work(llm))
        await gate.arrival()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert gate.steps_in_all() == 3
    assert "cancelling" not in caplog.text  # though the step outlived the loop


@pytest.mark.parametrize("closes", [True, False])
def test_leaving_a_stream_stops_the_engine_within_a_step(llm, closes):
    gate = Gate(llm)

    async def main():
        pieces = llm.astream("a", LONG)
        await anext(pieces)
        await gate.arrival()
        if closes:
            await pieces.aclose()
        else:
            del pieces
            await asyncio.sleep(0.01)  # the loop closes what is dropped
        return gate.steps_in_all()

    assert asyncio.run(main()) == 3


def test_requests_wait_on_no_thread_and_are_prepared_off_the_loop(llm, monkeypatch):
    gate, threads, encode = Gate(llm), set(), Tokenizer._encode
    monkeypatch.setattr(
        Tokenizer, "_encode", lambda *x, **y: threads.add(threading.get_ident()) or encode(*x, **y)
    )

    def load():
        status = llm._engine.status()
        return status.running + status.waiting

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        calls = [llm.achat(HI, SHORT), llm.agenerate("a", SHORT), gathered(llm.astream(HI, SHORT))]
        tasks = asyncio.gather(*calls, *(llm.achat(HI, SHORT) for _ in range(7)))
        while load() < 10:  # all are in the engine at once, though there is one thread to spare
            await asyncio.sleep(0.001)
        gate.opened.set()
        return await tasks

    assert len(asyncio.run(asyncio.wait_for(main(), 60))) == 10
    assert len(threads) == 1
    assert threading.get_ident() not in threads


def test_faults_reach_the_coroutine(llm):
    with pytest.raises(ContextOverflowError):
        asyncio.run(llm.agenerate([5] * 2000))
    with pytest.raises(ForerunError, match="role"):
        asyncio.run(gathered(llm.astream([{"content": "Hi"}])))

    async def main():
        async for _ in llm.astream("a", replace(LONG, logit_bias={tiny.EOS: -100})):
            gate.opened.set()
            llm.close()

    gate = Gate(llm)
    with pytest.raises(ForerunError, match="has been closed"):
        asyncio.run(main())
