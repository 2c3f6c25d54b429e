"""MTP heads of DeepSeek's, NVIDIA's and Qwen4's kinds, made of transformers' own layers.

`families.build_mtp` gives one. `read` gives the target's states, `logits` the guesses from the head's own,
and `stored` its tensors as its publisher names them.
"""

import copy
import math
import re

import torch
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayer, MtpLayerHC

FAMILIES = ["deepseek_v3", "glm4_moe_lite", "nemotron_h", "qwen4_exp_text", "qwen4_moe_text", "qwen4_text"]
_QWEN4 = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "mtp_block": "layers.0"}
_QWEN4 |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden"}


class _NemotronLayers(torch.nn.ModuleList):
    def forward(self, x, attention_mask, **_):
        return self[1](self[0](x, attention_mask=attention_mask))


class PublishedMtp(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self._target = (model,)  # in a tuple, so that its weights are not among the head's
        base, config = model.model, model.config
        block, self.family = type(base.layers[0]), config.model_type
        if self.family.startswith("qwen4"):
            config = copy.deepcopy(config)
            config.indexer_budget = 24  # past the tests' texts, since ours attends to every position
            last, mixer = config.num_hidden_layers - 1, base.hyper_connection_mixer
            self.layer = MtpLayerHC(config, block, type(mixer.hc_norm), type(mixer), last)
        elif self.family == "nemotron_h":
            numbers = [config.layers_block_type.index(kind) for kind in ("full_attention", "moe")]
            both = _NemotronLayers(block(config, number) for number in numbers)
            self.layer = MtpLayer(config, lambda *_: both, type(base.norm_f), 0)
        else:
            self.layer = MtpLayer(config, block, type(base.norm), config.num_hidden_layers - 1)

    def read(self, tokens):
        base = self._target[0].model
        if not self.family.startswith("qwen4"):
            return base(tokens, use_cache=False).last_hidden_state
        return self._streams(base, lambda: base(tokens, use_cache=False))

    def logits(self, state):
        mixer = getattr(self.layer, "hyper_connection_mixer", None)
        return self._target[0].lm_head(mixer(state) if mixer else state)

    def forward(self, tokens, hidden):
        base, count, streamed = self._target[0].model, tokens.shape[1], self.family.startswith("qwen4")
        embedded, positions = base.get_input_embeddings()(tokens), torch.arange(count).expand(tokens.shape)
        turns = None
        if hasattr(base, "rotary_emb"):
            turns = base.rotary_emb(embedded, positions.expand(3, -1, -1) if streamed else positions)
        mask = torch.full((count, count), -math.inf).triu(1).expand(len(tokens), 1, -1, -1)
        if streamed:
            mask = create_compression_mask(base.config, embedded, attention_mask=None, cache=None)

        def run():
            return self.layer(embedded, hidden, turns, mask, positions, None)

        return self._streams(self.layer, run) if streamed else run()

    @staticmethod
    def _streams(module, run):
        """As they enter the last mixer."""
        seen = []
        with module.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            run()
        return seen[0]

    def stored(self):
        model, own = self._target[0], self.layer.state_dict()
        if self.family.startswith("qwen4"):
            return {"mtp." + re.sub(r"^\w+", lambda x: _QWEN4.get(x[0], x[0]), k): v for k, v in own.items()}
        own = dict(pair for name, value in own.items() for pair in _by_expert(name, value))
        if self.family == "nemotron_h":
            own["mtp_block.1.final_layernorm.weight"] = own.pop("post_norm.weight")
            return {"mtp.layers." + (k[10:] if "mtp_block" in k else f"0.{k}"): v for k, v in own.items()}
        own["shared_head.norm.weight"] = own.pop("post_norm.weight")
        own["embed_tokens.weight"] = model.model.embed_tokens.weight.detach()
        own["shared_head.head.weight"] = model.lm_head.weight.detach()
        prefix = f"model.layers.{model.config.num_hidden_layers}."
        return {prefix + name.removeprefix("mtp_block."): value for name, value in own.items()}


def _by_expert(name, stack):
    module, _, kind = name.rpartition(".")
    if not module.endswith(".experts"):
        yield name, stack
        return
    kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    for number, matrices in enumerate(stack):
        for own, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
            yield f"{module}.{number}.{own}.weight", matrix


@torch.no_grad()
def their_guesses(mtp, text, guess):
    """The head's logits along the text, and then one step deeper, as `replay.guessed` gives ours."""
    tokens = torch.tensor([[*text, guess]])
    hidden = mtp.read(tokens[:, :-2])
    hidden = torch.cat([hidden, mtp(tokens[:, 1:-1], hidden)[:, -1:]], 1)
    return mtp.logits(mtp(tokens[:, 1:], hidden))[0].numpy()
