"""What a GGUF file says of an encoder's pooling and head, which is less than its original files said."""

from forerun.errors import ForerunError
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.load.gguf_mapping import GgufMapping
from forerun.load.pipeline import Pipeline, PipelineStep

_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
_DENSE = ("dense_2", "dense_3", "dense.0", "dense.1")  # by llama.cpp's names, and by Ollama's


def gguf_pipeline(metadata: Metadata, entries: list[TensorInfo], mapping: GgufMapping) -> Pipeline | None:
    """None for a model that writes text. Vectors are normalized, as llama.cpp's server gives them."""
    prefix, shapes = metadata.need("general.architecture", str), {x.name: x.shape for x in entries}
    stated = metadata.get(f"{prefix}.pooling_type", int)
    if stated == _RANK or "cls.output.weight" in shapes:
        return Pipeline(task="rerank", pair_prompt=metadata.get("tokenizer.chat_template.rerank", str))
    if stated and stated not in _POOLINGS:
        raise ForerunError(f"{metadata.path}: forerun lacks {prefix}.pooling_type={stated}")
    pooling = _POOLINGS[stated] if stated else mapping.pooling
    if pooling is None:
        return None
    steps = [
        PipelineStep("Dense", name, shapes[f"{name}.weight"][0])
        for name in _DENSE
        if shapes.get(f"{name}.weight")
    ]
    if metadata.get(f"{prefix}.normalize_embeddings", bool) is not False:
        steps.append(PipelineStep("Normalize"))
    return Pipeline(task="embed", pooling=(pooling,), steps=tuple(steps))
