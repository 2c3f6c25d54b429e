import json
import re

import families
import numpy as np
import pytest
import tiny
import torch
from models.replay import checkpoint_of, replayed, their_logits
from transformers.integrations import bitnet

from forerun import ForerunError
from forerun.load.gguf_file import TensorInfo
from forerun.load.ternary import I2_S, i2_s
from forerun.load.weight_file import WeightFile
from forerun.models import open_checkpoint, record_plan

UP = "model.layers.0.mlp.up_proj.weight"


def write(folder, kind, mode="offline", packs=True, edit=None, **settings):
    """Returns the float twin, whose matrices are what transformers' BitNet layers make of the identity."""
    model = families.build("bitnet", intermediate_size=128)
    tensors = dict(tiny.read_tensors(families.save(model, folder)))
    for name, parameter in model.named_parameters():
        if not name.endswith("_proj.weight"):
            continue
        rows, columns = parameter.shape
        if kind == "bitlinear":
            layer = bitnet.BitLinear(columns, rows, False, dtype=torch.float32)
        else:
            layer = bitnet.AutoBitLinear(columns, rows, False, online_quant=mode == "online")
        layer.weight.data = parameter.data
        if mode == "offline":
            size = parameter.data.abs().mean()
            trits = (parameter.data / size).round().clamp(-1, 1)
            packed = bitnet.pack_weights(trits.to(torch.int8))
            layer.weight.data = packed if kind == "bitlinear" else trits
            layer.weight_scale[0] = (1 / size if kind == "bitlinear" else size).bfloat16()
            tensors |= {
                name: (packed if packs else trits).numpy(),
                f"{name}_scale": layer.weight_scale.numpy(),
            }
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            parameter.data = layer(torch.eye(columns)).T
    if edit:
        edit(tensors)
    tiny.write_safetensors(folder / "model.safetensors", tensors)
    config = json.loads((folder / "config.json").read_text())
    stated = {"quant_method": "bitnet", "linear_class": kind, "quantization_mode": mode} | settings
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return model


@pytest.mark.parametrize(
    ("kind", "mode", "packs"),
    [
        ("bitlinear", "offline", True),
        ("autobitlinear", "offline", True),
        ("autobitlinear", "offline", False),
        ("autobitlinear", "online", False),
    ],
)
def test_every_kind_of_checkpoint_is_computed_as_ternary(tmp_path, kind, mode, packs):
    model = write(tmp_path, kind, mode, packs)
    checkpoint = checkpoint_of(tmp_path, "auto")
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight = checkpoint.tensors[name]
            assert weight.form.bits <= 2.5
            np.testing.assert_allclose(
                weight.floats(), parameter.data, rtol=5e-4 if mode == "online" else 1e-6
            )
            np.testing.assert_array_equal(weight.read(5, 27), weight.read(0, 32)[5:27])
    errors = replayed(record_plan(checkpoint)) - their_logits(model)
    assert errors.std() < 0.1  # of logits that spread by 2.5; activations have 8 bits


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_rms_norm": True}, "use_rms_norm=True"),
        ({"linear_class": "other"}, "linear_class='other'"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}_scale")}, "needs one weight_scale"),
        ({"edit": lambda tensors: tensors.update({UP: np.full((128, 64), 0.5)})}, "is not ternary"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, settings, cause):
    write(tmp_path, "autobitlinear", **settings)
    with pytest.raises(ForerunError, match=re.escape(cause)):
        open_checkpoint(tmp_path).tensors[UP].floats()


def test_bitnet_cpps_type_is_read_exactly(tmp_path):
    trits = np.random.default_rng(0).integers(-1, 2, (3, 256))
    data = [
        sum(block[j + 32 * i] + 1 << 6 - 2 * i for i in range(4))
        for block in trits.reshape(-1, 128)
        for j in range(32)
    ]
    (tmp_path / "data").write_bytes(bytes(data) + np.float32(0.3).tobytes())
    weight = i2_s(TensorInfo(WeightFile(tmp_path / "data"), "w", trits.shape, I2_S, 0), "w")
    np.testing.assert_array_equal(weight.floats(), trits.astype(np.float32) * np.float32(0.3))


@pytest.mark.parametrize(("bos", "function"), [("<s>", "silu"), ("<|begin_of_text|>", "relu2")])
def test_a_gguf_that_names_no_activation_is_known_by_its_vocabulary(tiny_folder, tmp_path, bos, function):
    metadata = {"tokenizer.ggml.tokens": [bos, *tiny.TOKENS[1:]]}
    file = tiny.write_gguf(tiny_folder, tmp_path / "m.gguf", architecture="bitnet", metadata=metadata)
    assert checkpoint_of(file).config["hidden_act"] == function
