"""The device, the precision, and the switches that make each device fast."""

import ctypes
import os
import platform
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from medvit.errors import MedvitError, RunError, in_brief, root_cause
from medvit.networks.ops import has_onednn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIN_MPS_TORCH = "2.13"  # earlier ones lack modes of grid_sample that augmentation uses, and do not fall back
MPS_FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"
# Only CUDA's allocator has an error of its own. The others, cuBLAS, cuDNN and the compiler raise a RuntimeError.
OUT_OF_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|Invalid buffer size|_ALLOC(ATION)?_FAILED"
)
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3


def choose_device(name: str) -> torch.device:
    """The device of this name, ready for use. `auto` is CUDA where present, and never MPS, which is unmeasured."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        return _prepare_cuda(device)
    if device.type == "mps":
        _check_mps()
    return device


def _prepare_cuda(device: torch.device) -> torch.device:
    """Under torchrun each process takes its own GPU."""
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise MedvitError(
            f"device: GPU {index} is wanted, and PyTorch sees {torch.cuda.device_count()}. "
            "Set device: cpu, or start fewer processes."
        )
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    return device


def _check_mps() -> None:
    if not torch.backends.mps.is_available():
        raise MedvitError("device: mps needs a Mac with Apple silicon, and PyTorch sees none. Set device: cpu.")
    if torch.__version__ < MIN_MPS_TORCH:
        raise MedvitError(
            f"device: mps needs torch {MIN_MPS_TORCH} or later, and this is {torch.__version__}. "
            "Upgrade torch, or set device: cpu."
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise MedvitError("device: mps takes one process. Start it without torchrun, or set device: cpu.")


def choose_precision(name: str, device: torch.device, training: bool) -> str:
    """The precision of this name. `auto` is half precision on CUDA, and for training on a CPU with bf16 kernels."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "mps":
        return "fp32"  # it has no transposed 3D convolution in half precision
    return "bf16" if training and has_onednn() and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def seed_all(device: torch.device, *entropy: int) -> None:
    """Seed Python, NumPy and torch. Cheap enough to call on every step."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel. Faulting them in again slows a CPU step by up to a half."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**28)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def synchronized_time(device: torch.device) -> float:
    """The clock in seconds, once the device has finished its queued work."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(root_cause(error)):
            raise RunError(f"Out of memory. {advice}") from None
        raise


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def is_dead_loader(error: BaseException) -> bool:
    """Whether a loader's worker died. torch raises this from a signal handler, so it can surface in any line."""
    if "DataLoader worker" in str(error):  # its own cause may be the queue or the socket that it left
        return "Caught" not in str(error)
    return error.__cause__ is not None and is_dead_loader(error.__cause__)


@contextmanager
def blaming(part: str, keys: str, batch: torch.Tensor) -> Iterator[None]:
    """Turn the error of a replaceable part of the config into a message that names the keys to check."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError, IndexError) as error:
        if isinstance(error, MedvitError) or is_out_of_memory(error) or is_dead_loader(error) or "gloo" in str(error):
            raise
        if MPS_FALLBACK in str(error):
            # medvit sets the variable, but torch reads it on import, which MONAI's command does first.
            raise MedvitError(
                f"{part} needs an operator that MPS lacks. To run that on the CPU, set {MPS_FALLBACK}=1 in the "
                "environment before Python starts."
            ) from error
        shape = "×".join(map(str, batch.shape))
        raise MedvitError(f"{part} failed on a batch of {shape}: {in_brief(error)}. Check {keys}.") from error


def compiled(module: Any, mode: bool | str) -> Any:
    """The module under `torch.compile`, with a graph for each shape. The mode `graphs` replays it as a CUDA graph."""
    if not mode:
        return module
    return torch.compile(module, dynamic=False, mode="reduce-overhead" if mode == "graphs" else None)
