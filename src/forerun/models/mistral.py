"""Mistral (Jiang et al., 2023): Llama, perhaps with a sliding window.

Its GGUF files usually state no window, and then have none.
"""

from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan


def _plan(reader: CheckpointReader) -> Plan:
    windows = reader.windows(lambda number: reader.config["sliding_window"] is not None)
    return Decoder(reader).record(lambda x, layer: llama.block(x, layer, windows[layer.number]))


# Its GGUF files call themselves llama.
ARCHITECTURE = Architecture(
    model_type="mistral",
    plan=_plan,
    defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    fixed={"hidden_act": "silu", "partial_rotary_factor": 1},
)
