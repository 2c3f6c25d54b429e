"""Compiles the launches of real shapes ahead of time, which needs no GPU, and reads what the cubins take."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from os.path import dirname
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import OVERLAPS_FROM, Gpu, KernelLaunch
from forerun.backends.cuda.step import Bucket
from forerun.measure.gpu import plans
from forerun.mesh.rewrite import Speculation, on_two_devices
from forerun.plan.batch import Capacity
from forerun.plan.mesh_ops import MeshOp
from forerun.plan.ops import Mamba2, Plan, Rope, ShortConvolution
from forerun.plan.record import Recorder
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import QuantType

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}  # the most that a block may have
_LAYER = replace(plans.EIGHT_BILLION, layers=1)
MIXTURE = plans.Shape(48, 2048, 768, 32, 4, 128, 151936, True, 128, 8)  # Qwen3-30B-A3B
_WIDE_HEADS = replace(_LAYER, heads=24, kv_heads=4, head_size=256)
_WIDEST_HEADS = replace(_LAYER, heads=8, kv_heads=2, head_size=512)  # Gemma 4's
_LATENTS = replace(_LAYER, heads=128, kv_heads=1, head_size=576)  # DeepSeek V3's


@dataclass(frozen=True)
class Cubin:
    name: str
    architecture: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    code_bytes: int
    instructions: list[str]  # for tensor cores
    pipelined: bool
    barriers: int
    loop: Counter[str]  # the instructions of the innermost loop that uses tensor cores


def launches() -> dict[str, KernelLaunch]:
    """Every kernel, and each branch of the matmul's and of attention's source, at a real model's sizes."""
    layer = plans.transformer(_LAYER, QuantType.Q4)
    found: dict[str, KernelLaunch] = {}
    for plan in (on_two_devices(layer, Speculation(0.1, 128)), plans.other_ops(256, 128)):
        for launch in launches_of(plan):
            found.setdefault(launch.kernel.__name__, launch)
    by_heads, *products = launches_of(plans.other_ops(256, 128), "matmul")
    biased, *_, ungated, _ = (x for x in products if x.grid[2] == 128)
    found |= {"matmul heads": by_heads, "matmul experts": biased, "matmul ungated": ungated}
    *_, found["route softmax"] = launches_of(plans.other_ops(256, 128), "route")
    hybrid = plans.recurrent(StateGroup(1, 16, 48, 128, 128, 4))
    found |= {name: next(launches_of(hybrid, name)) for name in ("convolve", "recur", "remember")}
    mamba = plans.recurrent(StateGroup(1, 8, 128, 128, 80, 4), Mamba2)
    found |= {f"{name} mamba-2": next(launches_of(mamba, name)) for name in ("convolve", "recur")}
    found["convolve alone"] = next(
        launches_of(plans.recurrent(StateGroup(1, 1, 1, 0, 2048, 3), ShortConvolution), "convolve")
    )
    for form in (
        QuantType.BF16,
        QuantType.Q8,
        QuantType.Q4_K,
        QuantType.Q6_K,
        QuantType.IQ4_XS,
        QuantType.PQ2_0,
        QuantType.MXFP4,
        QuantType.IQ1_M,
        QuantType.IQ2_XS,
        QuantType.IQ3_XXS,
    ):
        found[f"matmul {form.value}"] = next(launches_of(plans.product(form, 4096, 4096), "matmul"))
    for form in (QuantType.BF16, QuantType.Q4_K):
        found[f"matmul {form.value} prefill"] = next(
            launches_of(plans.product(form, 4096, 4096), "matmul", 128)
        )
    found["matmul gated"] = next(x for x in launches_of(layer, "matmul") if x.constants["ONWARD_SPAN"])
    mixture = plans.transformer(replace(MIXTURE, layers=2), QuantType.Q4_K)
    found["matmul experts prefill"] = next(x for x in launches_of(mixture, "matmul", 256) if x.grid[2] > 1)
    found |= {f"{name} fused": next(launches_of(mixture, name)) for name in ("rope_cache", "fix_up")}
    found["attend prefill"] = next(launches_of(layer, "attend", 128))
    found["attend prefill q8-q4"] = next(launches_of(plans.attention(_LAYER, "q8-q4"), "attend", 128))
    found["stage bf16"] = next(launches_of(plans.product(QuantType.BF16, 4096, 4096), "stage"))
    latent = plans.shared_attention(_LATENTS, latent=True)
    found |= {f"{name} latent": next(launches_of(latent, name)) for name in ("attend", "fix_up")}
    *_, found["rope_cache shared"] = launches_of(latent, "rope_cache")
    found["attend 512"] = next(launches_of(plans.attention(_WIDEST_HEADS, "f16"), "attend"))
    for kv, suffix in (("f16", ""), ("q8-q4", " q8-q4")):
        found["attend_picked" + suffix] = next(launches_of(_sparse(kv), "attend_picked"))
    found |= {name: next(launches_of(_sparse("f16"), name)) for name in ("score_blocks", "pick_blocks")}
    f = Recorder()
    found["stand_in"] = next(launches_of(f.finish(out=f.stand_in(f.input("x", 4096), 1)), "stand_in"))
    wide = plans.attention(_WIDE_HEADS, "q8-q4")
    return found | {
        f"{name} q8-q4": next(launches_of(wide, name)) for name in ("rope_cache", "attend", "fix_up")
    }


def _sparse(kv: str) -> Plan:
    """Qwen3.8-Flash-Next's attention."""
    f = Recorder()
    q, k, v, *index = (f.input(f"{i}", width) for i, width in enumerate((24 * 256, 512, 512, 4 * 128, 128)))
    plan = f.finish(f.sparse_attention((q, k, v), (index[0], index[1]), 256, Rope(np.ones(32)), 4, 512))
    return replace(plan, cache=plan.cache.stored_as(kv))


def launches_of(
    plan: Plan, name: str | None = None, rows: int = 16, branches: bool = True
) -> Iterator[KernelLaunch]:
    backend = CudaBackend(plan, Capacity(320, 64), Gpu(abstract=True))
    if plan.ops_of(MeshOp):
        backend.mesh.connect(object(), 0)
    for instruction in chain(*backend.replayer.instructions(Bucket(rows, rows, branches, rows > 32))):
        yield from (x for x in instruction.launches if name in (None, x.kernel.__name__))


def compile_launch(name: str, launch: KernelLaunch, architecture: int) -> Cubin:
    """Its arguments are specialized by the code that a real launch uses."""
    target, kernel = GPUTarget("cuda", architecture, 32), launch.kernel
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    keywords = launch.keywords(divmod(architecture, 10) == OVERLAPS_FROM, early=True)  # one card has overlap
    bound = bind(*launch.arguments, **keywords)
    options, *source = kernel._pack_args(backend, keywords, *bound)
    compiled: Any = triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin := compiled.asm["cubin"])
        file.flush()
        tool = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(tool, text=True)))
        sass = subprocess.run(
            [tool[0], "-sass", file.name],
            env={"PATH": dirname(tool[0])},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    ptx = compiled.asm["ptx"]
    instructions = sorted(set(re.findall(r"\b(?:wg|tcgen05\.)?mma[._][\w.]+", ptx)))
    sizes = int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared, _code_bytes(cubin)
    return Cubin(
        name, architecture, *sizes, instructions, "cp.async" in ptx, ptx.count("bar.sync"), _loop(sass)
    )


def _loop(sass: str) -> Counter[str]:
    code = [
        (int(at, 16), *x) for at, *x in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?(\w+)(.*?);", sass)
    ]
    jumps = ((int(rest.split("0x")[-1].split()[0], 16), at) for at, name, rest in code if name == "BRA")
    loops = (Counter(name for at, name, _ in code if start <= at <= end) for start, end in jumps)
    return min((x for x in loops if x["IMMA"] or x["HMMA"]), key=Counter.total, default=Counter())


def _code_bytes(elf: bytes) -> int:
    """The size of the sections that are marked as instructions."""

    def number(at: int, size: int) -> int:
        return int.from_bytes(elf[at : at + size], "little")

    headers = (number(0x28, 8) + i * number(0x3A, 2) for i in range(number(0x3C, 2)))
    return sum(number(header + 32, 8) for header in headers if number(header + 8, 8) & 4)
