"""Qwen3 (Yang et al., 2025): Llama with a norm on each head of q and k."""

from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture, PublishedDraft, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.qwen2 import qwen_windows
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def _plan(reader: CheckpointReader) -> Plan:
    windows = qwen_windows(reader, reader.count("max_window_layers", 28, least=0))
    return Decoder(reader).record(lambda x, layer: layer.swiglu(attend(x, layer, windows[layer.number])))


def attend(x: Tensor, layer: Layer, window: int | None) -> Tensor:
    q, k, v = layer.qkv(layer.norm(x, "input_layernorm"))
    return layer.output(layer.attention(layer.qk_norm(q, k, v), window), "self_attn.o_proj", residual=x)


LAYER_NAMES = llama.LAYER_NAMES | weight_names(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
GGUF = GgufMapping(layer_names=LAYER_NAMES, pre_tokenizers={"default": PRE_TOKENIZERS["qwen2"]})

ARCHITECTURE = Architecture(
    model_type="qwen3",
    plan=_plan,
    defaults={"head_dim": 128, "sliding_window": 4096},
    fixed=llama.FIXED,
    gguf={"qwen3": GGUF},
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
