"""The routes that embed and rerank, against transformers on tiny BERTs."""

import threading

import encoders
import numpy as np
import openai
import pytest
import torch
from encoders import QUERY, TEXTS
from server.rig import Server, wait_for
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from forerun import LLM
from forerun.server.limits import ServerLimits

LONG = "the cat " * 400
PROMPTS = {"query": "the ", "passage": "in "}


def _serving(folder):
    running = Server(LLM(folder, threads=1, weights="bf16"), limits=ServerLimits(inputs=8))
    running.folder = folder
    yield running
    running.close()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = encoders.write("bert", tmp_path_factory.mktemp("embedder"))
    yield from _serving(
        encoders.declare(
            folder, {"pooling_mode_mean_tokens": True}, transformer={"max_seq_length": 200}, prompts=PROMPTS
        )
    )


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    path = tmp_path_factory.mktemp("reranker")
    folder = encoders.write("bert", path, "AutoModelForSequenceClassification", num_labels=1)
    yield from _serving(encoders.amend(folder, sbert_ce_default_activation_function="torch.nn.Identity"))


@torch.no_grad()
def their_vectors(server, texts, **cut):
    tokenizer, model = AutoTokenizer.from_pretrained(server.folder), AutoModel.from_pretrained(server.folder)
    inputs = [tokenizer(text, return_tensors="pt", **cut) for text in texts]
    return np.array([model(**x).last_hidden_state[0].mean(0) for x in inputs]), [
        x.input_ids[0].tolist() for x in inputs
    ]


@torch.no_grad()
def their_scores(server, documents):
    tokenizer = AutoTokenizer.from_pretrained(server.folder)
    model = AutoModelForSequenceClassification.from_pretrained(server.folder)
    inputs = [tokenizer(QUERY, x, return_tensors="pt", return_token_type_ids=True) for x in documents]
    return np.array([model(**x).logits.item() for x in inputs]), sum(x.input_ids.numel() for x in inputs)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embed(server, texts, **fields):
    reply = server.openai.embeddings.create(model="any", input=texts, extra_body=fields)
    return np.array([x.embedding for x in reply.data])


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_openai_client_gets_a_unit_vector_for_each_text(embedder):
    vectors, ids = their_vectors(embedder, TEXTS)
    packed = embedder.openai.embeddings.create(model="any", input=TEXTS)  # it asks for base64
    assert (packed.object, packed.model) == ("list", "tiny")
    assert [(x.object, x.index) for x in packed.data] == [("embedding", n) for n in range(len(TEXTS))]
    assert packed.usage.prompt_tokens == packed.usage.total_tokens == sum(map(len, ids))
    np.testing.assert_allclose([x.embedding for x in packed.data], unit(vectors), atol=3e-3)
    assert embedder.openai.embeddings.create(model="any", input=TEXTS, encoding_format="float") == packed


def test_each_form_of_input_gives_the_same_bits(embedder):
    _, ids = their_vectors(embedder, TEXTS[:2])
    both = embed(embedder, TEXTS[:2])
    assert (embed(embedder, ids) == both).all()
    assert (embed(embedder, TEXTS[1]) == both[1:]).all()
    assert (embed(embedder, ids[1]) == both[1:]).all()
    for path, field in (("/embedding", "content"), ("/embeddings", "input")):
        expected = [{"index": n, "embedding": [vector]} for n, vector in enumerate(both.tolist())]
        assert post(embedder, path, **{field: TEXTS[:2]}) == expected


def test_dimensions_scaling_and_prompts(embedder):
    vectors, _ = their_vectors(embedder, ["cat", "the cat", "in cat"])
    for fields, expected in [
        ({"dimensions": 10}, unit(vectors[:1, :10])),
        ({"normalize": False}, vectors[:1]),
        ({"embd_normalize": -1}, vectors[:1]),
        ({"prompt_name": "query"}, unit(vectors[1:2])),
        ({"input_type": "search_document"}, unit(vectors[2:])),
    ]:
        np.testing.assert_allclose(embed(embedder, "cat", **fields), expected, atol=0.02)


def test_a_long_text_is_named_unless_the_request_asks_to_truncate(embedder):
    with pytest.raises(
        openai.BadRequestError, match="text 1 has 802 tokens, and the context holds 200"
    ) as error:
        embed(embedder, ["cat", LONG])
    assert (error.value.code, error.value.param) == ("context_length_exceeded", "input")
    for kept, asked in [
        (200, {"truncate": True}),
        (200, {"truncate_prompt_tokens": -1}),
        (9, {"truncate_prompt_tokens": 9}),
    ]:
        reply = post(embedder, "/v1/embeddings", input=LONG, **asked)
        assert reply["usage"]["prompt_tokens"] == kept
        vectors, _ = their_vectors(embedder, [LONG], truncation=True, max_length=kept)
        np.testing.assert_allclose([reply["data"][0]["embedding"]], unit(vectors), atol=3e-3)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(reranker, path):
    scores, tokens = their_scores(reranker, TEXTS)
    reply = post(reranker, path, model="any", query=QUERY, documents=TEXTS, top_n=len(TEXTS))
    assert reply["results"] == reply["data"]
    assert reply["results"] == [
        {"index": n, "relevance_score": pytest.approx(scores[n], abs=0.01)} for n in np.argsort(-scores)
    ]
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}


def test_top_n_and_documents_as_objects(reranker):
    order = np.argsort(-their_scores(reranker, TEXTS)[0])
    objects = [{"text": text, "id": n} for n, text in enumerate(TEXTS)]
    for given, shown in ((objects, objects), (TEXTS, [{"text": text} for text in TEXTS])):
        results = post(reranker, "/v1/rerank", query=QUERY, documents=given, top_n=2, return_documents=True)[
            "results"
        ]
        assert [x["document"] for x in results] == [shown[n] for n in order[:2]]
    assert post(reranker, "/v1/rerank", query=QUERY, documents=[])["results"] == []


def test_teis_shape_has_probabilities_unless_raw_scores_are_asked_for(reranker):
    logits, _ = their_scores(reranker, TEXTS)
    sent = {
        "query": QUERY,
        "texts": TEXTS,
        "return_text": True,
        "truncate": True,
        "truncation_direction": "Right",
    }
    for raw, scores in ((True, logits), (False, torch.tensor(logits).sigmoid().numpy())):
        assert post(reranker, "/rerank", raw_scores=raw, **sent) == [
            {"index": n, "score": pytest.approx(scores[n], abs=0.01), "text": TEXTS[n]}
            for n in np.argsort(-logits)
        ]


@pytest.mark.parametrize(
    ("who", "path", "body", "cause"),
    [
        ("embedder", "/v1/embeddings", {}, "input is required"),
        ("embedder", "/v1/embeddings", {"input": []}, "input is empty"),
        ("embedder", "/v1/embeddings", {"input": [[]]}, "text 0 is an empty list"),
        ("embedder", "/v1/embeddings", {"input": [99999]}, "99999"),
        ("embedder", "/v1/embeddings", {"input": ["a"] * 9}, "the count of inputs is 9, and the limit is 8"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        ("embedder", "/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncation_side": "left"}, "truncation_side"),
        ("embedder", "/embedding", {"content": "a", "embd_normalize": 1}, "embd_normalize"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "rerank"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "rerank"),
        ("reranker", "/v1/rerank", {"query": "a"}, "documents or texts"),
        (
            "reranker",
            "/v1/rerank",
            {"query": "a", "documents": [{"title": "b"}]},
            "documents[0].text is required",
        ),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b"] * 9}, "the limit is 8"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b", LONG]}, "document 1 has"),
        ("server", "/v1/embeddings", {"input": "a"}, "a model that writes text"),
    ],
)
def test_a_bad_request_names_its_cause(request, who, path, body, cause):
    reply = request.getfixturevalue(who).http.post(path, json=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("who", "method", "path", "body"),
    [
        ("embedder", "embed", "/v1/embeddings", {"input": TEXTS}),
        ("reranker", "rerank", "/v1/rerank", {"query": QUERY, "documents": TEXTS}),
    ],
)
def test_a_hang_up_stops_the_work(request, monkeypatch, who, method, path, body):
    server = request.getfixturevalue(who)
    encoder, started, ended = server.service.encoder, threading.Event(), []
    real = getattr(encoder, method)

    def held(*texts, cancelled, **settings):
        started.set()
        wait_for(cancelled)
        try:
            return real(*texts, cancelled=cancelled, **settings)
        except BaseException as error:
            ended.append(type(error).__name__)
            raise

    monkeypatch.setattr(encoder, method, held)
    with server.send(path, body):
        assert started.wait(120)
    wait_for(lambda: ended)
    assert ended == ["CancelledError"]
