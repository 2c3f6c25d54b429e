"""The ops that a model is made of. Each states its width, its cost and its meaning in NumPy."""

from forerun.plan.ops.attention import CAUSAL, Attention, CacheLayer, Indexer, Mask, Rope, RopeCache
from forerun.plan.ops.base import HIDDEN, LOGITS, Op, Plan, Row, Tensor
from forerun.plan.ops.elementwise import Activation, Elementwise
from forerun.plan.ops.ngrams import NgramEmbed, NgramTable
from forerun.plan.ops.products import Experts, GatedMatmul, Matmul, Route
from forerun.plan.ops.recurrent import DeltaNet, Mamba2, Recurrent, ShortConvolution
from forerun.plan.ops.rows import Concat, Embed, Hadamard, Input, LayerNorm, Norm, Select, Slice, StandIn

__all__ = [
    "CAUSAL",
    "HIDDEN",
    "LOGITS",
    "Activation",
    "Attention",
    "CacheLayer",
    "Concat",
    "DeltaNet",
    "Elementwise",
    "Embed",
    "Experts",
    "GatedMatmul",
    "Hadamard",
    "Indexer",
    "Input",
    "LayerNorm",
    "Mamba2",
    "Mask",
    "Matmul",
    "NgramEmbed",
    "NgramTable",
    "Norm",
    "Op",
    "Plan",
    "Recurrent",
    "Rope",
    "RopeCache",
    "Route",
    "Row",
    "Select",
    "ShortConvolution",
    "Slice",
    "StandIn",
    "Tensor",
]
