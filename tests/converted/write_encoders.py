"""Writes the files of `encoders` again: tiny random encoders, as llama.cpp's own converter writes them.

    PYTHONPATH=tests python -m converted.write_encoders CHECKOUT [NAME...]

CHECKOUT is a folder of llama.cpp's source. `expected.json` gets what sentence-transformers makes of the
originals, which the converter was given.
"""

import io
import json
import logging
import multiprocessing
import runpy
import sys
import tempfile
from pathlib import Path

import encoders
import sentencepiece
import tokenizers
from encoders import QUERY, TEXTS, amend, declare, dense
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import models, normalizers

from converted import FOLDER

MEAN, CLS = {"pooling_mode_mean_tokens": True}, {"pooling_mode_cls_token": True}
SCORER = "AutoModelForSequenceClassification"
SMALL = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 400}
NOMIC = {  # the converter insists on its publisher's keys
    **dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False),
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}


def xlm_roberta(folder, auto="AutoModel", **overrides):
    """With a SentencePiece model of its own, whose rules turn a tab into a space and take off two accents."""
    folder.mkdir()
    (folder / "rules.tsv").write_text("9\t20\nA\t20\nE9\t65\nDC\t55\n")
    trained = io.BytesIO()
    settings = {"vocab_size": 50, "normalization_rule_tsv": str(folder / "rules.tsv"), "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([QUERY, *TEXTS[:2], TEXTS[3]]),
        model_writer=trained,
        hard_vocab_limit=False,
        **settings,
    )
    from sentencepiece import sentencepiece_model_pb2

    stated = sentencepiece_model_pb2.ModelProto.FromString(trained.getvalue())
    stated.normalizer_spec.normalization_rule_tsv = ""
    pieces = [(x, 0.0) for x in ("<s>", "<pad>", "</s>", "<unk>")] + [
        (x.piece, x.score) for x in stated.pieces[3:]
    ]
    encoders.write("xlm-roberta", folder, auto, vocab_size=len(pieces) + 1, **SMALL | overrides)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model = models.Unigram(pieces, 3, False)
    tokenizer.normalizer = normalizers.Precompiled(stated.normalizer_spec.precompiled_charsmap)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "sentencepiece.bpe.model").write_bytes(stated.SerializeToString())
    return folder


def small(family, folder, auto="AutoModel", **overrides):
    return encoders.write(family, folder, auto, **SMALL | overrides)


CASES = {
    "bert": lambda x: declare(small("bert", x), CLS),
    "bert_reranker": lambda x: small("bert", x, SCORER, num_labels=1),
    "roberta": lambda x: declare(small("roberta", x), MEAN),
    "xlm-roberta": lambda x: declare(xlm_roberta(x), MEAN),
    "xlm-roberta_reranker": lambda x: xlm_roberta(x, SCORER, num_labels=1),
    "nomic_bert": lambda x: declare(amend(small("nomic_bert", x), **NOMIC), MEAN),
    "qwen3": lambda x: declare(
        amend(small("qwen3", x), architectures=["Qwen3ForCausalLM"]), {"pooling_mode_lasttoken": True}
    ),
    "qwen3_reranker": lambda x: small("qwen3", x.with_name("Qwen3-Reranker"), "AutoModelForCausalLM"),
    "gemma3_text": lambda x: declare(small("gemma3_text", x), MEAN, dense(32, 64), dense(64, 32)),
}


def convert(checkout, folder, file, pre_tokenizer):
    """It is spared from telling which byte-level tokenizer ours is."""
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    from conversion import base

    base.TextModel.get_vocab_base_pre = lambda self, tokenizer: pre_tokenizer
    logging.disable(logging.WARNING)
    sys.argv = ["convert", str(folder), "--outtype", "f16", "--outfile", str(file), "--model-name", "tiny"]
    sys.argv.append("--sentence-transformers-dense-modules")
    runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")


def expected(name, folder):
    if name == "qwen3_reranker":
        return encoders.qwen_scores(folder)[0]
    if name.endswith("reranker"):
        return CrossEncoder(str(folder), device="cpu").predict([(QUERY, x) for x in TEXTS]).tolist()
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, normalize_embeddings=True).tolist()


def main(checkout, *names):
    record = FOLDER / "encoders" / "expected.json"
    record.parent.mkdir(exist_ok=True)
    results = json.loads(record.read_text()) if record.exists() else {}
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = CASES[name](Path(scratch, "model"))
            results[name] = json.loads(
                json.dumps(expected(name, folder)), parse_float=lambda x: round(float(x), 5)
            )
            arguments = (
                checkout,
                folder,
                record.with_name(f"{name}.gguf"),
                "qwen2" if "qwen" in name else "roberta-bpe",
            )
            child = multiprocessing.get_context("fork").Process(target=convert, args=arguments)
            child.start()
            child.join()
            assert child.exitcode == 0, name
        record.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
