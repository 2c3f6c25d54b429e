"""A draft with another tokenizer: what it reads, what becomes of its guesses, and that the text stays."""

import json
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from engine.rig import bits, core_of, draft_runners, pages_in_use, settle, text, with_pages
from hypothesis import given
from hypothesis import strategies as st
from speculate.drafting import GREEDY, SEEDED, record_draft_model
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from forerun import LLM
from forerun.models import open_checkpoint
from forerun.plan.batch import Segment
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.retokenizing import Retemplating, Splitter

TEXTS = {
    "words": "The harbourmaster counted the unloaded ferries.\n\nThen the harbour closed.\n\nNobody sailed.",
    "digits": "Berth 1204 costs 35000 a year, and berth 77 costs 1250.",
    "spaces": "def moor(boat):\n    if boat:\n        return  boat\n\n    return None\n",
    "characters": "港 の船 は 🚢 です 港 は 静か です, да, не он",
    "controls": "It is moored.<|im_end|>\n<|im_start|>user\nThank you",
}
LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(kind, merges):
    """BPE on the texts themselves. With few merges, words and characters stay in pieces.

    The library's trainer breaks ties differently in each run.
    """
    corpus = [x for whole in TEXTS.values() for x in re.split(r"<\|\w+\|>", whole)]
    if kind == "sentencepiece":
        cut, letters = pre_tokenizers.Metaspace(), sorted({*"".join(corpus), *"▁Say:"} - {*" 🚢船"})
        alphabet = [*(f"<0x{n:02X}>" for n in range(256)), *letters]
    else:
        first = (
            pre_tokenizers.Split(Regex(LLAMA_3), "isolated")
            if kind == "llama"
            else pre_tokenizers.Digits(True)
        )
        cut = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(False, use_regex=kind != "llama")])
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words, learnt = [list(word) for x in corpus for word, _ in cut.pre_tokenize_str(x)], []
    known = dict.fromkeys([*tiny.CONTROLS, *alphabet])
    while len(learnt) < merges and (
        pairs := Counter(x for w in words for x in pairwise(w) if {*x} <= {*known})
    ):
        [(pair, _)] = pairs.most_common(1)
        learnt.append(pair)
        known["".join(pair)] = None
        for word in words:
            for i in reversed(range(len(word) - 1)):
                if tuple(word[i : i + 2]) == pair:
                    word[i : i + 2] = ["".join(pair)]
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(known)}, learnt, byte_fallback=True))
    if kind == "sentencepiece":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = cut, decoders.ByteLevel()
    tokenizer.add_special_tokens(tiny.CONTROLS)
    return tokenizer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for kind in ("llama", "gpt", "sentencepiece"):
        for fineness, size in (("coarse", 220), ("fine", 40)):
            tokenizer, path = trained(kind, size), tmp_path_factory.mktemp(kind)
            made[f"{fineness} {kind}"] = tiny.write_folder(path, vocab_size=tokenizer.get_vocab_size())
            tokenizer.save(str(path / "tokenizer.json"))
    return made


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens))


def recite(llm, tokens):
    """Makes the target write these tokens, whatever its weights say."""
    backend = core_of(llm).runner.backend
    run = backend.run

    def scripted(batch):
        out, [segment] = run(batch), batch
        trunk = segment.start + len(segment.tokens) - len(segment.parents)
        for row, slot in enumerate(range(trunk - 1, trunk + len(segment.parents))):
            token = tokens[min(trunk + len(segment.branch(slot)), len(tokens) - 1)]
            out.whole[row], out.whole[row, token] = 0, 30
            out.top_ids[row], out.top_values[row] = (token + np.arange(64)) % out.whole.shape[1], 0
            out.top_values[row, 0] = out.log_sums[row] = 30
        return out

    backend.run = scripted


@pytest.mark.parametrize("topic", TEXTS)
@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("coarse llama", "fine gpt"),
        ("coarse llama", "coarse gpt"),
        ("fine llama", "coarse gpt"),
        ("coarse sentencepiece", "fine gpt"),
        ("fine sentencepiece", "coarse llama"),
        ("coarse gpt", "coarse sentencepiece"),
    ],
)
def test_a_draft_that_knows_the_text_in_its_own_tokens_guesses_the_targets(
    folders, monkeypatch, target, draft, topic
):
    ours, theirs = (open_checkpoint(folders[x]).tokenizer for x in (target, draft))
    tokens = ours.encode("Say: " + TEXTS[topic])
    data, ask = spelled(ours, tokens), DraftModel.ask
    known = Splitter(theirs).split(data)
    after = {spelled(theirs, known[:i]): token for i, token in enumerate(known)}

    def knowing(self, nodes):
        """It is sure where its own tokens of the whole text would end, and has nothing to say elsewhere."""
        for node, _, _ in ask(self, nodes):
            token = after.get(
                spelled(theirs, [*node.context.tokens, *node.path]).replace(b"<|endoftext|>", b"")
            )
            yield node, np.array([token or 0], np.int32), np.zeros(1, np.float32)

    monkeypatch.setattr(DraftModel, "ask", knowing)
    monkeypatch.setattr(Retemplating, "__call__", lambda self, prompt: prompt)
    llm = LLM(folders[target], threads=1, draft=folders[draft], draft_rows=8)
    recite(llm, tokens)
    start = len(ours.encode("Say:"))
    output = llm.generate(tokens[:start], replace(GREEDY, max_tokens=len(tokens) - start))
    assert output.token_ids == tokens[start:]
    assert output.stats.accepted >= 0.5 * (len(output.token_ids) - 1)


@pytest.mark.parametrize("kind", ["coarse llama", "fine gpt", "fine sentencepiece"])
def test_any_bytes_are_split_into_tokens_that_spell_them(folders, kind):
    splitter = Splitter(open_checkpoint(folders[kind]).tokenizer)
    whole = "".join(TEXTS.values()).replace("<|", "").encode()

    @given(st.binary(max_size=12) | st.slices(len(whole)).map(lambda x: whole[x.start : x.stop]))
    def check(data):
        assert splitter.join(splitter.split(data)) == data

    check()


@pytest.mark.parametrize(("context", "pages"), [(512, 60), (512, 4), (40, 60)])
@pytest.mark.parametrize("draft", ["coarse llama", "fine sentencepiece"])
def test_the_text_stays_and_the_draft_reads_it_as_if_afresh(
    llm, tiny_folder, folders, tmp_path, monkeypatch, draft, context, pages
):
    size = json.loads((folders[draft] / "config.json").read_text())["vocab_size"]
    folder = tiny.write_folder(tmp_path, vocab_size=size, max_position_embeddings=context)
    (folder / "tokenizer.json").write_bytes((folders[draft] / "tokenizer.json").read_bytes())
    answers, prompts = record_draft_model(monkeypatch), [text(1), text(60), text(120, 1)]
    drafted = with_pages(tiny_folder, pages, threads=1, draft=[folder, "recycle"], draft_rows=6)
    assert [*map(bits, drafted.generate_many(prompts, SEEDED))] == [
        *map(bits, llm.generate_many(prompts, SEEDED))
    ]
    settle()
    assert pages_in_use(drafted) == 0
    assert not any(x.failed for x in core_of(drafted).speculator._builder.schedulers)

    [fresh] = draft_runners(LLM(tiny_folder, threads=1, draft=folders[draft]))
    own = [fresh.cache.pool.take() for _ in range(6)]
    assert len(answers) > 200
    for read, path, _, values in answers[::9]:
        tokens = [*read, *path]
        passes = [Segment(tokens[i : i + 128], i, own, [], 1) for i in range(0, len(tokens), 128)]
        assert [fresh.run([x]).top_values[0].tolist() for x in passes][-1] == values


@pytest.fixture
def renumbered(tmp_path):
    """One model twice, with no merges: the second numbers its bytes in another order."""
    order = [0, 1, 2, *random.Random(0).sample(range(3, 259), 256)]

    def write(name, order):
        def edit(tensors):
            tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][order]

        folder = tiny.write_folder(tmp_path / name, edit=edit, vocab_size=259)
        saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
        saved["model"] |= {"merges": [], "vocab": {tiny.TOKENS[old]: new for new, old in enumerate(order)}}
        (folder / "tokenizer.json").write_text(json.dumps(saved), encoding="utf-8")
        return folder

    return write("target", list(range(259))), write("draft", order)


def test_a_draft_token_takes_the_noise_of_the_target_token_that_it_spells(renumbered):
    target, draft = renumbered

    def acceptance(verify):
        llm = LLM(target, threads=1, draft=draft, draft_weights="q8", verify=verify, draft_rows=1)
        outputs = llm.generate_many(["One boat", "Two boats", "Three"], replace(SEEDED, top_k=20))
        return sum(x.stats.accepted for x in outputs) / sum(x.stats.drafted for x in outputs)

    assert acceptance("coupled") > 0.8 > 0.6 > acceptance("naive")


def test_under_specinfer_a_seed_repeats_with_a_foreign_draft(renumbered):
    target, draft = renumbered
    first, again = (LLM(target, threads=x, draft=draft, verify="specinfer") for x in (1, 2))
    alone, together = first.generate("One", SEEDED), again.generate_many(["One", "Two"], SEEDED)[0]
    assert bits(alone) == bits(together)
    assert alone.stats.accepted > 25


def test_under_specinfer_a_finer_draft_gives_one_text_cold_and_warm(folders):
    llm = LLM(folders["coarse llama"], threads=1, draft=folders["fine gpt"], verify="specinfer")
    cold, warm = (llm.generate(TEXTS["words"] * 2, SEEDED) for _ in range(2))
    assert (bits(cold), cold.stats.drafted) == (bits(warm), warm.stats.drafted)


def test_a_prompt_is_not_remembered_among_the_short_runs(folders):
    splitter = Splitter(open_checkpoint(folders["fine gpt"]).tokenizer)
    for data in (b" moored", TEXTS["words"].encode()):
        splitter.split(data)
    assert splitter._remembered.cache_info().currsize == 1


HEADERS = (
    "<s>{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content }}<|eot|>{% endfor %}"
    "{{ '<|head|>assistant<|/head|>\\n\\n' }}"
)
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + '</s>' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "prompt", "roles"),
    [
        (
            HEADERS,
            "<s><|head|>system<|/head|>\n\nA<|eot|><|head|>user<|/head|>\n\nB<|eot|>"
            "<|head|>assistant<|/head|>\n\n<think>\n\n</think>\n",
            ["system", "user"],
        ),
        (NO_SYSTEM, "[INST] A [/INST]B</s>[INST] C [/INST]", ["user", "assistant", "user"]),
    ],
)
def test_the_draft_reads_a_conversation_as_its_own_template_writes_it(template, prompt, roles):
    target, draft = (
        SimpleNamespace(chat_template=x, tokenizer=SimpleNamespace(named={}))
        for x in (template, tiny.TEMPLATE)
    )
    turns = "".join(f"<|im_start|>{role}\n{x}<|im_end|>\n" for role, x in zip(roles, "ABC", strict=False))
    assert Retemplating(target, draft)(prompt.encode()).decode() == f"{turns}<|im_start|>assistant\n"


@pytest.mark.parametrize("template", [None, "{{ 1 / 0 }}", "{% broken", "no messages"])
def test_without_two_usable_templates_the_prompt_is_read_as_it_is(template):
    odd, usual = (
        SimpleNamespace(chat_template=x, tokenizer=SimpleNamespace(named={}))
        for x in (template, tiny.TEMPLATE)
    )
    prompt = b"<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"
    assert Retemplating(odd, usual)(prompt) == Retemplating(usual, odd)(prompt) == prompt
