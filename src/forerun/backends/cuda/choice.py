"""Whether a GPU can be used. Without an NVIDIA driver, asking imports nothing."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_LEAST_CAPABILITY = (8, 0)
_LEAST_TORCH = (2, 11)
_INSTALL = 'in the source of forerun, run `pip install ".[cuda]"`'


def has_driver() -> bool:
    return any(Path(name).exists() for name in _DRIVER_FILES)


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def obstacle() -> str | None:
    """Why device=cuda cannot work, and what to try."""
    if not interpreted() and not has_driver():
        return "no NVIDIA driver is loaded; install one, or start the container with --gpus all"
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        return f"{missing[0]} is not installed; {_INSTALL}"
    if interpreted():
        return None
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler for its launcher; install gcc"
    try:
        return _obstacle_in_torch()
    except Exception as error:  # a broken install, a card that is full or taken, a forked process
        return f"torch cannot start the GPU: {first_line(error)}"


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _obstacle_in_torch() -> str | None:
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of it"
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _LEAST_TORCH:
        return f"torch {torch.__version__} is too old; {_INSTALL}"
    if not torch.cuda.is_available():
        return f"torch sees no GPU; check CUDA_VISIBLE_DEVICES, and the driver for CUDA {torch.version.cuda}"
    if (capability := torch.cuda.get_device_capability(index())) < _LEAST_CAPABILITY:
        name, number = torch.cuda.get_device_name(index()), ".".join(map(str, capability))
        return f"{name} has compute capability {number}; the kernels need 8.0 (Ampere) or later"
    torch.ones(1, device=f"cuda:{index()}").item()  # makes a context, and runs one of torch's kernels
    return None


def index() -> int:
    """Each of torchrun's processes on a host takes a card of its own."""
    import torch

    return int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)


def free_bytes() -> int:
    """With what torch holds and does not use."""
    import torch

    spare = torch.cuda.memory_reserved(index()) - torch.cuda.memory_allocated(index())
    return int(torch.cuda.mem_get_info(index())[0] + spare)
