"""How an Encoder batches, refuses and stops. Its numbers are compared in tests/models/test_encoders.py."""

import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import encoders
import numpy as np
import pytest
from encoders import QUERY, TEXTS, declare, dense

from forerun import _native
from forerun.engine import Encoder, Engine, open_engine
from forerun.engine.encoder import encoder_bytes
from forerun.engine.encoder_runner import BATCH_ROWS, BATCH_TEXTS, EncoderRunner
from forerun.errors import ContextOverflowError, ForerunError
from forerun.load import Tokenizer
from forerun.models import open_checkpoint, task_at
from forerun.options import Options

pytestmark = pytest.mark.usefixtures("quick_closing")

ONE = Options(threads=1)
MEAN = {"pooling_mode_mean_tokens": True}
# Short and long ones, among them one past a span of attention and a batch's rows.
MIXED = [*TEXTS, "a " * 520, *(f"cat {'the ' * count}" for count in range(0, 70, 12))]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def embedder(family):
        folder = encoders.write(family, tmp_path_factory.mktemp(family))
        pooling = MEAN | {"pooling_mode_weightedmean_tokens": True}
        layer, settings = dense(128, 40, "activation.Tanh", bias=True), {"max_seq_length": 600}
        return declare(folder, pooling, layer, "Normalize", transformer=settings, prompts={"query": "cat: "})

    def reranker(family):
        folder = tmp_path_factory.mktemp(family)
        return encoders.write(family, folder, "AutoModelForSequenceClassification", num_labels=1)

    made = {family: embedder(family) for family in ("bert", "gemma3_text")}
    return made | {"pairs": reranker("bert"), "prompted": reranker("qwen3")}


@pytest.fixture
def encoder(folders):
    with Encoder(folders["bert"], ONE) as made:
        yield made


@pytest.fixture
def batches(monkeypatch):
    """The lengths of each batch's texts. `batches.before`, if set, is called as each begins."""

    class Batches(list):
        before = runner = None

    seen, real = Batches(), EncoderRunner.run

    def run(self, texts):
        seen.append([len(text.tokens) for text in texts])
        seen.runner = weakref.ref(self)
        if seen.before:
            seen.before()
        return real(self, texts)

    monkeypatch.setattr(EncoderRunner, "run", run)
    return seen


def results(encoder, texts):
    if encoder.task == "embed":
        return encoder.embed(texts, truncate=True).vectors
    return encoder.rerank(QUERY, texts, truncate=True).scores


@pytest.mark.parametrize("name", ["bert", "gemma3_text", "pairs", "prompted"])
def test_the_bits_are_the_same_alone_and_in_any_batch_thread_count_and_instruction_set(
    folders, name, monkeypatch
):
    with Encoder(folders[name], ONE) as encoder:
        alone = np.concatenate([results(encoder, [text]) for text in MIXED])
        assert len(np.unique(alone, axis=0)) == len(MIXED)
        with ThreadPoolExecutor(3) as callers:
            for found in callers.map(lambda _: results(encoder, MIXED[::-1]), range(3)):
                assert found[::-1].tobytes() == alone.tobytes()
    for threads, isa in enumerate(_native.usable_isas(), 2):
        monkeypatch.setenv("FORERUN_ISA", isa)
        with Encoder(folders[name], Options(threads=threads, device="cpu")) as encoder:
            assert results(encoder, MIXED).tobytes() == alone.tobytes()


@pytest.mark.parametrize("name", ["bert", "gemma3_text", "pairs"])
def test_the_reference_device_and_each_weight_type_agree(folders, name):
    def run(**options):
        with Encoder(folders[name], Options(threads=1, **options)) as encoder:
            return results(encoder, TEXTS[:3])

    exact = run(weights="bf16")
    np.testing.assert_allclose(run(weights="bf16", device="reference"), exact, atol=1e-3)
    assert 0 < abs(run(weights="q8") - exact).max() < abs(run(weights="q4") - exact).max() < 0.3


def test_texts_are_packed_with_no_padding(encoder, batches):
    _, counts = encoder.embed(["a"] * 70 + ["a " * 198] * 5 + ["a " * 598])
    assert counts == [3] * 70 + [200] * 5 + [600]
    assert batches == [[3] * BATCH_TEXTS, [3] * 6 + [200] * 2, [200] * 2, [200], [600]]


def test_a_short_call_joins_the_next_batch_of_a_large_one(encoder, batches):
    with ThreadPoolExecutor(1) as other:

        def arrive():
            batches.before = None
            short.append(other.submit(encoder.embed, ["a"]))
            while encoder.status().waiting < 1 and not short[0].done():
                threading.Event().wait(0.001)

        short, batches.before = [], arrive
        encoder.embed(["a " * 98] * 50)
    assert short[0].result().tokens == [3]
    assert batches[1] == [100, 3, 100, 100, 100, 100]
    assert max(map(sum, batches)) <= BATCH_ROWS


def test_a_cancelled_call_stops_before_its_next_batch(encoder, batches):
    with pytest.raises(CancelledError):
        encoder.embed(["a " * 98] * 50, cancelled=lambda: len(batches) == 2)
    assert len(batches) == 2
    assert encoder.embed(["a"]).tokens == [3]


def test_a_batch_that_fails_costs_only_its_own_calls(encoder, batches):
    batches.before = lambda: 1 / 0
    with pytest.raises(ForerunError, match="ZeroDivisionError"):
        encoder.embed(TEXTS)
    batches.before = None
    assert encoder.embed(["a"]).tokens == [3]
    assert encoder.status().failure is None


def test_closing_fails_calls_and_frees_the_runner(encoder, batches):
    closer = threading.Thread(target=encoder.close)

    def close():
        closer.start()
        while not encoder.status().failure:
            threading.Event().wait(0.001)

    batches.before = close
    with pytest.raises(ForerunError, match="has been closed"):
        encoder.embed(["a " * 98] * 50)
    closer.join()
    assert len(batches) == 1
    assert batches.runner() is None
    with pytest.raises(ForerunError, match="has been closed"):
        encoder.embed(["a"])


def test_too_long_a_text_is_named_with_both_numbers_before_any_work(encoder, batches):
    with pytest.raises(
        ContextOverflowError, match="text 1 has 601 tokens, and the context holds 600"
    ) as caught:
        encoder.embed(["a " * 598, "a " * 599])
    assert (caught.value.tokens, caught.value.context, caught.value.estimated) == (601, 600, False)
    with pytest.raises(ContextOverflowError, match="text 0 has 601 tokens"):
        encoder.embed([[5] * 601])
    assert not batches


@pytest.mark.parametrize("name", ["bert", "pairs", "prompted"])
@pytest.mark.parametrize("unit", ["a ", "a", " ", "猫"])
def test_little_of_a_huge_text_is_read(folders, name, unit, monkeypatch):
    read, real = [], Tokenizer.encode_many
    monkeypatch.setattr(
        Tokenizer, "encode_many", lambda self, xs: read.extend(map(len, xs)) or real(self, xs)
    )
    texts = ["a", unit * (8_000_000 // len(unit))]
    with Encoder(folders[name], ONE) as encoder:
        with pytest.raises(
            ContextOverflowError, match=rf"(text|document) 1 has \d+ .* holds {encoder.context} "
        ):
            encoder.embed(texts) if encoder.task == "embed" else encoder.rerank(QUERY, texts)
        assert len(results(encoder, texts)) == 2
    assert sum(read) < 200_000


def test_truncating_keeps_the_start_and_the_closing_mark(encoder):
    def vector(text, **settings):
        return encoder.embed([text], **settings).vectors.tobytes()

    assert vector("a " * 598 + "cat " * 5000, truncate=True) == vector("a " * 598)
    assert vector("a b c d", truncate=4) == vector("a b")
    assert vector(encoder.tokenizer.encode("a b c d"), truncate=4) == vector("a b")


def test_a_long_query_leaves_room_for_the_document(folders):
    for name in ("pairs", "prompted"):
        with Encoder(folders[name], ONE) as encoder:
            scores, counts = encoder.rerank("a " * 2000, ["cat", "hello"], truncate=True)
        assert counts == [640, 640]
        assert scores[0] != scores[1]


def test_dimensions_keeps_the_first_numbers_and_normalizes_again(encoder):
    whole, cut = encoder.embed(TEXTS, normalize=False).vectors, encoder.embed(TEXTS, dimensions=8).vectors
    assert whole.shape == (len(TEXTS), 40)
    np.testing.assert_allclose(cut, whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1)[:, None], rtol=1e-6)


def test_odd_input_has_a_sensible_reading(encoder):
    assert encoder.embed([]).vectors.shape == (0, 40)
    assert encoder.embed(iter(["", "a\ud83d", np.array([2, 5, 3])])).tokens == [2, 3, 3]


@pytest.mark.parametrize(
    ("texts", "settings", "cause"),
    [
        ("one text", {}, "texts must be a list, not str"),
        (["a", None], {}, "text 1 must be a string or a list of token ids"),
        ([b"a"], {}, "not bytes"),
        ([[]], {}, "text 0 is an empty list"),
        ([[1, 999]], {}, "text 0 has the token id 999"),
        (["a"], {"dimensions": 41}, "dimensions must be an integer from 1 to 40"),
        (["a"], {"truncate": 2}, "no room beside the 2"),
        (["a"], {"prompt_name": "passage"}, "no prompt named 'passage'; it has 'query'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(encoder, texts, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        encoder.embed(texts, **settings)


def test_a_model_of_the_wrong_kind_says_what_it_is(folders, encoder, tiny_folder):
    with pytest.raises(ForerunError, match=r"is an embedding model, and cannot write text; .* LLM\.embed"):
        Engine(folders["bert"], ONE)
    with pytest.raises(ForerunError, match="is a reranker, and cannot write text"):
        Engine(folders["prompted"], ONE)
    with pytest.raises(ForerunError, match="is an embedding model, and cannot rerank"):
        encoder.rerank(QUERY, TEXTS)
    with pytest.raises(ForerunError, match="is a model that writes text, and cannot embed"):
        Encoder(tiny_folder, ONE)
    with open_engine(tiny_folder, Options(threads=1, draft="off")) as engine:
        assert (type(engine), task_at(tiny_folder)) == (Engine, "generate")


def test_memory_shortens_the_context_unless_that_was_asked_for(folders, encoder):
    folder, needed = folders["bert"], encoder_bytes(open_checkpoint(folders["bert"]), ONE)
    assert (encoder.nbytes, encoder.context) == (needed, 600)
    with Encoder(folder, Options(threads=1, memory=needed - 1)) as short:
        assert (short.context, short.short_of_memory) == (576, True)
        assert short.nbytes < needed
    with pytest.raises(ForerunError, match=r"with a context of 600 needs .* and the budget is"):
        Encoder(folder, Options(threads=1, memory=needed - 1, context=600))
    with pytest.raises(ForerunError, match="the budget is 100 kB"):
        Encoder(folder, Options(threads=1, memory="100kB"))


def test_context_may_pass_the_trained_length_but_not_the_positions(folders):
    with Encoder(folders["bert"], Options(threads=1, context=640)) as encoder:
        assert encoder.embed(["a " * 638]).tokens == [640]
    with pytest.raises(ForerunError, match=r"context is 641, but .* reaches 640"):
        Encoder(folders["bert"], Options(threads=1, context=641))
