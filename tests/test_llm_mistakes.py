"""Whatever an argument of the Python API holds, the call works or raises `ForerunError`."""

import asyncio
import inspect
from contextlib import suppress
from dataclasses import fields
from functools import partial

import encoders
import numpy as np
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.chat.keywords import ChatKeywords
from forerun.chat.question import Question
from forerun.options import Options

ONE = SamplingParams(max_tokens=1)
HI = [{"role": "user", "content": "Hi"}]
PLAIN = {"threads": 1, "draft": "off", "device": "cpu"}
# No name here could be a model's, so the hub is never asked.
ODD = [
    *(True, -1, 2**70, 10**400, 1.5, float("nan"), 1j, "", b"x", object(), range(2), {1}),
    *([], [None], [-1], [1.5], ["\ud800"], [[]], [{}], {}, {1: 2}, {"a": object()}),
    *(np.array(1), np.array([1, 2]), np.array([]), np.array([["a"]])),
]
TEXTS = ["x", "\0", "\ud800"]
FIRST = {
    "generate": ["a"],
    "agenerate": ["a"],
    "generate_many": [["a"]],
    "chat": [HI],
    "achat": [HI],
    "chat_many": [[HI]],
    "stream": [HI],
    "astream": [HI],
    "score": ["ab"],
    "tokenize": [HI],
    "detokenize": [[1]],
    "embed": [["a"]],
    "rerank": ["a", ["a"]],
}
METHODS = [
    name for name, x in vars(LLM).items() if inspect.isfunction(x) and name[0] != "_" and name != "close"
]


@pytest.fixture(scope="module")
def folders(tiny_folder, tmp_path_factory):
    embedder = encoders.write("bert", tmp_path_factory.mktemp("embed"))
    encoders.declare(embedder, {"pooling_mode_mean_tokens": True})
    kind = "AutoModelForSequenceClassification"
    reranker = encoders.write("bert", tmp_path_factory.mktemp("rerank"), kind, num_labels=1)
    return dict.fromkeys(METHODS, tiny_folder) | {"embed": embedder, "rerank": reranker}


def finish(result):
    async def drain():
        return [item async for item in result]

    if inspect.isasyncgen(result) or inspect.iscoroutine(result):
        return asyncio.run(drain() if inspect.isasyncgen(result) else result)
    return list(result) if inspect.isgenerator(result) else result


def arguments(method):
    """Every argument's name, and a call that works."""
    parameters = list(inspect.signature(getattr(LLM, method)).parameters)[1:]
    names = [
        x for name in parameters for x in (ChatKeywords.__annotations__ if name == "keywords" else [name])
    ]
    return names, dict(zip(names, FIRST[method], strict=False)) | (
        {"params": ONE} if "params" in names else {}
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_argument_of_a_method_is_used_or_refused(folders, method, quick_closing):
    names, good = arguments(method)
    with LLM(folders[method], **PLAIN) as llm:
        call = getattr(llm, method)
        for name in names:
            for value in ODD + TEXTS:
                with suppress(ForerunError):
                    finish(call(**good | {name: value}))
        finish(call(**good))
        for wrong in ({}, good | {"max_tokens": 1}):
            with pytest.raises(ForerunError):
                finish(call(**wrong))
    if "tokenize" not in method:  # the tokenizer outlives the model
        with pytest.raises(ForerunError, match="closed"):
            finish(call(**good))


def test_each_option_is_used_or_refused(tiny_folder, tmp_path, monkeypatch, quick_closing):
    monkeypatch.chdir(tmp_path)
    for name in ["model", *(x.name for x in fields(Options) if x.name[0] != "_")]:
        for value in ODD:
            with suppress(ForerunError), LLM(**{"model": tiny_folder, **PLAIN, name: value}) as llm:
                assert len(llm.chat(HI, ONE).token_ids) == 1


def test_each_sampling_setting_is_used_or_refused(llm):
    for name in (x.name for x in fields(SamplingParams)):
        for value in ODD + TEXTS:
            with suppress(ForerunError):
                llm.generate("a", SamplingParams(**{"max_tokens": 1, name: value}))
    assert len(llm.generate("a", ONE).token_ids) == 1


def test_each_field_of_a_message_or_a_tool_is_used_or_refused(llm):
    def called(**function):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}} | function}]}

    for value in ODD + TEXTS:
        keys = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
        messages = [{"role": "assistant", "content": "a", key: value} for key in keys]
        messages += [called(name=value), called(arguments=value)]
        messages += [{"role": "user", "content": [{"type": "text", key: value}]} for key in ("type", "text")]
        for message in messages:
            with suppress(ForerunError):
                llm.chat([*HI, message, *HI], ONE, thinking=False)
        for key in ("type", "function", "name", "description", "parameters", "strict"):
            with suppress(ForerunError):
                llm.chat(HI, ONE, tools=[{"name": "f", key: value}])
    assert len(llm.chat(HI, ONE).token_ids) == 1


@pytest.mark.parametrize(
    ("mistake", "before", "message"),
    [
        (lambda llm: LLM(), TypeError, r"^LLM\(\) missing 1 required .* 'model'$"),
        (lambda llm: SamplingParams(max_token=1), TypeError, "'max_token'; did you mean 'max_tokens'"),
        (lambda llm: SamplingParams(5), TypeError, r"^SamplingParams\(\) takes 1 positional"),
        (
            lambda llm: llm.generate("a", seed=1),
            TypeError,
            "'seed'; sampling settings go in a SamplingParams",
        ),
        (lambda llm: llm.detokenize(np.array(1)), TypeError, "^detokenize cannot use .*0-d array"),
        (lambda llm: llm.tokenize("a", add_special=np.ones(2)), ValueError, "truth value"),
        (lambda llm: SamplingParams(t_max_predict_ms=10**400), OverflowError, "too large"),
    ],
)
def test_what_python_refuses_is_also_still_pythons_own_error(llm, mistake, before, message):
    with pytest.raises(before, match=message) as raised:
        mistake(llm)
    assert isinstance(raised.value, ForerunError)


def test_an_error_in_the_callers_own_code_stays_as_it_is(llm):
    def prompts():
        yield int("mine")

    for call in (
        lambda: llm.generate_many(prompts()),
        lambda: llm.generate_many(["a"], ONE, progress=lambda done, total: int("mine")),
    ):
        with pytest.raises(ValueError, match="mine") as raised:
            call()
        assert type(raised.value) is ValueError


@pytest.mark.parametrize("method", ["chat", "chat_many", "achat", "astream", "close"])
def test_a_fault_in_foreruns_own_work_is_not_put_down_to_an_argument(llm, monkeypatch, method):
    fault = partial(int, "ours")  # it leaves no frame of the caller's in the traceback
    with monkeypatch.context() as patch:
        for owner, name in ((Question, "output"), (Question, "piece"), (llm._engine, "close")):
            patch.setattr(owner, name, staticmethod(fault))
        with pytest.raises((TypeError, ValueError), match=r"integer|ours") as raised:
            finish(getattr(llm, method)(**({} if method == "close" else arguments(method)[1])))
    assert not isinstance(raised.value, ForerunError)


def test_frameworks_can_tell_the_async_methods():
    assert inspect.iscoroutinefunction(LLM.achat)
    assert inspect.isasyncgenfunction(LLM.astream)
