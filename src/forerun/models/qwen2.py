"""Qwen2 and Qwen2.5 (Yang et al., 2024): Llama with biases on q, k and v."""

from forerun.load.gguf_mapping import GgufMapping
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture, PublishedDraft
from forerun.models.decoder import Decoder
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan


def _plan(reader: CheckpointReader) -> Plan:
    windows = qwen_windows(reader, reader.count("max_window_layers", 28, least=0))
    return Decoder(reader).record(lambda x, layer: llama.block(x, layer, windows[layer.number], bias=True))


def qwen_windows(reader: CheckpointReader, first: int) -> list[int | None]:
    """Published configs state a window, and then turn it off."""
    used = bool(reader.config.get("use_sliding_window")) and reader.config["sliding_window"] is not None
    return reader.windows(lambda number: used and number >= first)


ARCHITECTURE = Architecture(
    model_type="qwen2",
    plan=_plan,
    defaults={"sliding_window": 4096},
    fixed={"hidden_act": "silu", "partial_rotary_factor": 1},
    gguf={
        "qwen2": GgufMapping(
            layer_names=llama.LAYER_NAMES | llama.QKV_BIASES,
            pre_tokenizers={"default": PRE_TOKENIZERS["qwen2"]},
        )
    },
    drafts=(PublishedDraft("Qwen/Qwen2.5-0.5B-Instruct", 494e6, ("<|im_end|>", 151645)),),
)
