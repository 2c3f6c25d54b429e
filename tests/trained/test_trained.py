"""The trained models of over 1 GB, against transformers. `make test-trained` runs these; they need 16 GB."""

import gc
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from forerun import LLM, SamplingParams

pytestmark = [pytest.mark.timeout(1800)]
MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
MODELS += ["ibm-granite/granite-3.3-2b-instruct", "ibm-granite/granite-4.0-350m"]
QUESTION = [
    {"role": "system", "content": "Answer in one sentence. /no_think"},
    {"role": "user", "content": "What is the capital of France?"},
]


@torch.no_grad()
def their_logprobs(name, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].log_softmax(1)
    return rows[range(len(rows)), tokens[1:]]


@pytest.mark.parametrize("name", MODELS)
def test_in_bf16_the_mean_gap_to_transformers_f32_log_probabilities_is_under_0_02(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(topics["execmodel"])[:400]
    expected = their_logprobs(name, tokens)
    gc.collect()
    with LLM(name, weights="bf16", draft="off") as llm:
        gaps = (torch.tensor(llm.score(tokens)) - expected).abs()
    print(f"{name}: mean gap {gaps.mean():.5f}, largest {gaps.max():.4f}, over {len(gaps)} tokens")
    assert gaps.mean() < 0.02


@pytest.mark.parametrize("name", MODELS)
def test_a_chat_is_rendered_as_transformers_does_and_answered_alike_with_and_without_drafts(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    prompt = theirs.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=0)
    with LLM(name, draft="off", threads=1) as llm:
        plain = llm.generate(prompt, params)
    with LLM(name, draft_rows=4) as llm:
        drafted = llm.chat(QUESTION, params)
    assert ("Paris" in plain.text, plain.finish_reason) == (True, "stop")
    assert drafted.logprobs == plain.logprobs
    assert drafted.stats.drafted > 0


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_general_draft_guesses_a_model_of_another_tokenizer_and_changes_no_bit(name, temperature):
    question = [
        QUESTION[0] | {"content": "/no_think"},
        {"role": "user", "content": "Explain 12 * 345 in steps."},
    ]
    params = SamplingParams(max_tokens=64, temperature=temperature, seed=1, logprobs=0)
    with LLM(name, draft="off") as llm:
        plain = llm.chat(question, params)
    with LLM(name, draft_rows=6) as llm:
        llm._engine.wait_for_draft()
        drafted = llm.chat(question, params)
    print(f"{name}: {len(drafted.token_ids) / drafted.stats.steps:.2f} tokens a step")
    assert drafted.logprobs == plain.logprobs
    assert drafted.stats.accepted_by["model"] > len(drafted.token_ids) / 4
