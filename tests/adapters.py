"""Seeded LoRA adapters, made and saved by PEFT."""

import warnings
import zlib

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

_LEFT = ("lm_head", ".gate", ".router", "mamba.out_proj", "mixer.out_proj")  # PEFT refuses the last two


def linears(model):
    """A pattern for a model's linear layers, but for its head and its routers."""
    found = (name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear))
    return "|".join(name for name in found if not name.endswith(_LEFT))


def adapt(model, path, targets=None, strength=0.3, **settings):
    """Puts an adapter on a torch model, saves it, and returns PEFT's model. All that it trains is noise."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets or linears(model)} | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it remarks on tied weights
        adapted = get_peft_model(model, config).eval()
        for name, parameter in adapted.named_parameters():
            if not parameter.requires_grad:
                continue
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            noise = torch.from_numpy(rng.standard_normal(tuple(parameter.shape))).float()
            if "lora_A" in name or "lora_B" in name:
                parameter.data.copy_(
                    noise * (strength if "lora_B" in name else 1) / parameter.shape[1] ** 0.5
                )
            elif "lora_embedding" in name:
                parameter.data.copy_(noise * 0.2)
            else:
                parameter.data.mul_(1 + 0.2 * noise)
        adapted.save_pretrained(path)
    return adapted
