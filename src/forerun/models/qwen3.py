"""Qwen3 (Yang et al., 2025): Llama with a norm on each head of q and k."""

from collections.abc import Callable
from dataclasses import replace

from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture, PublishedDraft, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.encoding import GGUF_HEAD_NAMES, EncoderBody, EncoderRecorder
from forerun.models.qwen2 import qwen_windows
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor

# What Qwen3-Reranker was trained to read (Zhang et al., 2025), with its publisher's default instruction.
_PAIR_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def _plan(reader: CheckpointReader) -> Plan:
    return Decoder(reader).record(_block(reader))


def _encoder(reader: CheckpointReader) -> EncoderBody:
    """Qwen3-Embedding and Qwen3-Reranker stay causal, so only the last token has seen the whole text."""
    f, reach = EncoderRecorder(bidirectional=False), reader.count("max_position_embeddings", 32768)
    plan = f.plan(Decoder(reader, f=f).stack(_block(reader)))
    return EncoderBody(plan=plan, reach=reach, scored="lasttoken", pair_prompt=_PAIR_PROMPT)


def _block(reader: CheckpointReader) -> Callable[[Tensor, Layer], Tensor]:
    windows = qwen_windows(reader, reader.count("max_window_layers", 28, least=0))
    return lambda x, layer: layer.swiglu(attend(x, layer, windows[layer.number]))


def attend(x: Tensor, layer: Layer, window: int | None) -> Tensor:
    q, k, v = layer.qkv(layer.norm(x, "input_layernorm"))
    return layer.output(layer.attention(layer.qk_norm(q, k, v), window), "self_attn.o_proj", residual=x)


LAYER_NAMES = llama.LAYER_NAMES | weight_names(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
GGUF = GgufMapping(layer_names=LAYER_NAMES, pre_tokenizers={"default": PRE_TOKENIZERS["qwen2"]})

ARCHITECTURE = Architecture(
    model_type="qwen3",
    plan=_plan,
    encoder=_encoder,
    rerankers=r"(?i)qwen3.?reranker",
    defaults={"head_dim": 128, "sliding_window": 4096},
    fixed=llama.FIXED,
    gguf={"qwen3": replace(GGUF, outer_names=GGUF_HEAD_NAMES)},
    drafts=(PublishedDraft("Qwen/Qwen3-0.6B", 596e6, ("<|im_end|>", 151645)),),
    heads=(
        PublishedHead("deepseek-ai/dspark_qwen3_4b_block7", "Qwen/Qwen3-4B"),
        PublishedHead("deepseek-ai/dspark_qwen3_8b_block7", "Qwen/Qwen3-8B"),
        PublishedHead("deepseek-ai/dspark_qwen3_14b_block7", "Qwen/Qwen3-14B"),
        PublishedHead("z-lab/Qwen3-4B-DFlash-b16", "Qwen/Qwen3-4B"),
        PublishedHead("z-lab/Qwen3-8B-DFlash-b16", "Qwen/Qwen3-8B"),
        PublishedHead("RedHatAI/Qwen3-8B-speculator.eagle3", "Qwen/Qwen3-8B"),
        PublishedHead("RedHatAI/Qwen3-14B-speculator.eagle3", "Qwen/Qwen3-14B"),
        PublishedHead("RedHatAI/Qwen3-32B-speculator.eagle3", "Qwen/Qwen3-32B"),
    ),
)
