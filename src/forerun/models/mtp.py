"""Multi-token prediction (DeepSeek-AI, 2024): one more block, which reads a token beside a hidden state.

Every family's tensors take Qwen's names, which start with "mtp.".
"""

from collections.abc import Callable

from forerun.load.gguf_mapping import weight_names
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head
from forerun.plan.ops import HIDDEN, Tensor
from forerun.plan.passes import expose

BLOCK = "mtp.layers.0."
_INPUTS = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
# DeepSeek and NVIDIA keep these within the block.
RENAMED = {rf"^mtp\.layers\.0\.{theirs}\.": f"mtp.{ours}." for theirs, ours in _INPUTS.items()}
GGUF_NAMES = weight_names(
    **_INPUTS, shared_head_norm="norm", embed_tokens="embed_tokens", shared_head_head="lm_head"
)


def mtp_head(model: Decoder, block: Callable[[Tensor, Layer], Tensor], copies: bool = False) -> Head:
    """It has its target's embedding and output matrix, unless it has others that are not mere `copies`."""
    f, own, table, logits = model.f, Layer(model, "mtp."), model.table(), model.head()
    if copies:
        model.reader.skip("mtp.embed_tokens.", "mtp.lm_head.")
    if own.has("embed_tokens.weight") and not copies:
        table = own.weight("embed_tokens.weight", *table.shape)
    if own.has("lm_head.weight") and not copies:
        logits = own.weight("lm_head.weight", *logits.shape)

    token = own.norm(f.embed(table), "pre_fc_norm_embedding")
    x = own.output(f.concat(token, own.norm(f.input(HIDDEN, model.width), "pre_fc_norm_hidden")), "fc")
    x = f.mark("final", own.norm(block(x, Layer(model, BLOCK)), "norm"))
    step = expose(f.finish(f.matmul(x, logits)), ["final"])
    return Head(step, step, ("final",))
