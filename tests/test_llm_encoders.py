"""`LLM` over an embedding model or a reranker. tests/models/test_encoders.py checks their numbers."""

import encoders
import numpy as np
import pytest
from engine.rig import bits

from forerun import LLM, ForerunError, SamplingParams
from forerun.engine import Encoder, Engine
from forerun.errors import ContextOverflowError
from forerun.options import Options

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=1)
HI = [{"role": "user", "content": "Hi"}]


def test_detokenize_drops_only_the_space_that_sentencepiece_adds(tmp_path):
    llm = LLM(encoders.declare(encoders.write("xlm-roberta", tmp_path), {"pooling_mode_mean_tokens": True}))
    assert llm.detokenize(llm.tokenize("the cat")) == "the cat"


def test_an_embedding_model_embeds_and_does_nothing_else(tmp_path):
    folder = encoders.write("bert", tmp_path)
    encoders.declare(folder, {"pooling_mode_mean_tokens": True}, prompts={"query": "the "})
    settings = {"prompt_name": "query", "dimensions": 8, "normalize": True, "truncate": True}
    with (
        LLM(folder, threads=1, context=16) as llm,
        Encoder(folder, Options(threads=1, context=16)) as encoder,
    ):
        vectors = llm.embed(encoders.TEXTS, **settings)
        assert (vectors.shape, vectors.dtype, llm.context) == ((len(encoders.TEXTS), 8), np.float32, 16)
        assert np.array_equal(vectors, encoder.embed(encoders.TEXTS, **settings).vectors)
        assert llm.detokenize(llm.tokenize("the cat")) == "the cat"
        with pytest.raises(ContextOverflowError):
            llm.embed(encoders.TEXTS)
        for call in (
            llm.generate,
            llm.stream,
            llm.score,
            lambda x: llm.chat(HI),
            lambda x: llm.rerank(x, [x]),
        ):
            with pytest.raises(ForerunError, match="is an embedding model"):
                call("a")
    with pytest.raises(ForerunError, match="closed"):
        llm.embed(["a"])


def test_a_reranker_that_is_a_language_model_still_generates(tmp_path):
    folder, options = (
        encoders.write("qwen3", tmp_path / "Qwen3-Reranker", "AutoModelForCausalLM"),
        Options(threads=1),
    )
    with (
        LLM(folder, threads=1) as llm,
        Encoder(folder, options) as encoder,
        Engine(folder, options) as engine,
    ):
        assert bits(llm.generate("hello", GREEDY)) == bits(engine.generate("hello", GREEDY))
        scores = llm.rerank(encoders.QUERY, encoders.TEXTS, truncate=True)
        assert np.array_equal(scores, encoder.rerank(encoders.QUERY, encoders.TEXTS, truncate=True).scores)
    with pytest.raises(ForerunError, match="closed"):
        llm.generate("hello")
