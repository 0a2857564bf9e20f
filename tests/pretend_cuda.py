"""A simulated GPU on a CPU. It finds faults of logic, and says nothing of speed, memory or CUDA's own arithmetic.

Tensors keep their values on the CPU, and their storage is marked as the GPU's. As on a real one, mixing devices is an
error, and so is a wait for the device under `torch.cuda.set_sync_debug_mode("error")`. It sees calls from Python, and
not those within torch's own operators or its backward pass.

`pretending("mps")` is Apple's GPU instead. It refuses what that one lacks or is reported to get wrong: float64, queued
copies, and permuted tensors in a convolution or a batch norm.

`python -m tests.pretend_cuda MODULE ARGUMENTS` runs a module under it.
"""

import runpy
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MEMORY = 8 * 10**9
# Their result, or its shape, depends on values, so the host must wait for them.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "equal", "allclose"}
READS |= {"nonzero", "argwhere", "unique", "masked_select", "bincount"}
CROSS_DEVICE = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "result_type", "is_same_size"}
CROSS_DEVICE |= {"view_as", "expand_as", "reshape_as"}
PRODUCTS = {"conv2d", "conv3d", "linear", "bmm", "baddbmm"}
NEEDS_CONTIGUOUS_ON_MPS = {"conv2d", "conv3d", "conv_transpose3d", "batch_norm"}


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def marked(result, on_gpu=True):
    for tensor in tensors_in(result) if on_gpu else ():
        tensor.untyped_storage().on_gpu = True
    return result


def in_float32(func, first, *rest, **options):
    """A half-precision product, computed in float32: a CPU's half kernels are slow, and faulty on thin grids."""
    kind = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else first.dtype
    if kind.itemsize > 2:
        return func(first, *rest, **options)
    with torch.autocast("cpu", enabled=False):
        rounded = [value.to(kind).float() if isinstance(value, Tensor) else value for value in (first, *rest)]
        return func(*rounded, **options).to(kind)


class PretendCuda(TorchFunctionMode):
    """A simulated CUDA device. `waits` lists each time that the host would have waited."""

    device = torch.device("cuda", 0)

    def __init__(self):
        super().__init__()
        self.strict = False
        self.waits = []
        self.attributes = {"device": self.device, f"is_{self.device.type}": True, "is_cpu": False}

    def wait(self, reason):
        self.waits.append(reason)
        if self.strict:
            raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            key = getattr(func.__self__, "__name__", "")
            on_gpu = is_marked(args[0])
            if on_gpu and key in self.attributes:
                return self.attributes[key]
            return marked(func(*args), on_gpu and key == "grad")
        if name in ("to", "cuda", "cpu"):
            return self.move(name, *args, **kwargs)
        given = tensors_in(args[0]) if name == "__deepcopy__" else tensors_in(args, kwargs)
        if on_gpu := any(map(is_marked, given)):
            self.check(name, args, kwargs, given)
        if kwargs.get("device") is not None and (wanted := torch.device(kwargs["device"]).type) != "meta":
            was_on_gpu = on_gpu
            on_gpu = wanted == self.device.type
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor") and on_gpu != was_on_gpu:
                self.wait("a blocking copy")
                return marked(func(*args, **kwargs).clone(), on_gpu)
        elif name == "new_tensor" and on_gpu:
            self.wait("a blocking copy")
        result = in_float32(func, *args, **kwargs) if on_gpu and name in PRODUCTS else func(*args, **kwargs)
        return marked(result, on_gpu and name not in CROSS_DEVICE and "meta" not in str(kwargs.get("device")))

    def move(self, name, tensor, *args, copy=False, **kwargs):
        if name == "to":
            device, dtype, queued, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and is_marked(args[0]):
                device = self.device
        else:
            device, dtype, queued = torch.device(name), None, False
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        on_gpu = is_marked(tensor) if device is None else device.type == self.device.type
        if (crosses := on_gpu != is_marked(tensor)) and not queued:
            self.wait("a blocking copy")
        return marked(tensor.to(dtype=dtype, copy=copy or crosses, memory_format=kwargs.get("memory_format")), on_gpu)

    def check(self, name, args, kwargs, given):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        from_host = [tensor for tensor in given if not is_marked(tensor) and tensor.ndim]
        indexes = name in ("__getitem__", "__setitem__") and is_marked(args[0])
        if from_host and not indexes and name not in CROSS_DEVICE:
            raise RuntimeError(f"Expected all tensors to be on the same device ({name})")
        parts = (args[1] if isinstance(args[1], tuple) else args[1:2]) if indexes else ()
        picks = any(isinstance(part, list) or getattr(part, "dtype", None) == torch.bool for part in parts)
        copies = from_host and (indexes or name == "copy_") and not kwargs.get("non_blocking")
        if name in READS or picks or copies:
            self.wait(name)


class PretendMps(PretendCuda):
    device = torch.device("mps", 0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if getattr(func, "__name__", "") == "__get__":
            return result
        on_gpu = [tensor for tensor in tensors_in(result) if is_marked(tensor)]
        if any(tensor.dtype == torch.float64 for tensor in on_gpu):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        if on_gpu and (kwargs or {}).get("non_blocking"):
            raise RuntimeError("A queued copy to MPS may read its source after that is freed")
        return result

    def check(self, name, args, kwargs, given):
        super().check(name, args, kwargs, given)
        if name in NEEDS_CONTIGUOUS_ON_MPS and not all(tensor.is_contiguous() for tensor in given):
            raise RuntimeError(f"MPS may crash or be wrong on a permuted tensor ({name})")


class PretendGraph(TorchDispatchMode):
    """A CUDA graph. Recording runs the operators and undoes their writes. A replay runs them on the same tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            for argument, value in zip(func._schema.arguments, args, strict=False):
                # Batch norm's schema does not admit that it writes its statistics.
                if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                    self.overwritten += [(tensor.data, tensor.clone()) for tensor in tensors_in(value)]
            result = func(*args, **kwargs)
            if not func.is_view and torch.Tag.inplace_view not in func.tags:
                self.calls.append((func, *tree_map_only(Tensor, lambda x: x.data, (args, kwargs, result))))
        return result

    @contextmanager
    def recording(self, mode):
        strict = mode.strict
        mode.strict = True
        try:
            with torch.random.fork_rng([]), self:
                yield
        finally:
            mode.strict = strict
            with torch._C.DisableTorchFunction():
                for tensor, before in reversed(self.overwritten):
                    tensor.copy_(before)

    def replay(self):
        with torch._C.DisableTorchFunction():
            for func, args, kwargs, results in self.calls:
                for target, value in zip(tensors_in(results), tensors_in(func(*args, **kwargs)), strict=True):
                    target.copy_(value)


STREAM = SimpleNamespace(wait_stream=lambda other: None)
# What each module's functions return.
ANSWERS = {
    "cuda": {
        torch.cuda: {
            "is_available": True,
            "device_count": 1,
            "is_bf16_supported": True,
            "get_device_name": "Simulated GPU",
            "get_device_properties": SimpleNamespace(total_memory=MEMORY, major=9, minor=0),
            "is_current_stream_capturing": False,
            "Stream": STREAM,
            "current_stream": STREAM,
            "stream": nullcontext(),
            "graph_pool_handle": None,
            "mem_get_info": (MEMORY, MEMORY),
            **dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated", "current_device"], 0),
            **dict.fromkeys(["set_device", "synchronize", "reset_peak_memory_stats", "empty_cache"]),
        },
    },
    "mps": {
        torch.backends.mps: {"is_available": True, "get_name": "Simulated GPU"},
        torch.mps: {"recommended_max_memory": MEMORY, "synchronize": None},
    },
}


@contextmanager
def pretending(device_type="cuda"):
    mode = PretendMps() if device_type == "mps" else PretendCuda()
    group = torch._C._group_tensors_by_device_and_dtype
    autocast = torch.autocast.__init__

    def group_by_pretended_device(lists, *rest):
        return {(lists[0][0].device, dtype): tensors for (_, dtype), tensors in group(lists, *rest).items()}

    with pytest.MonkeyPatch.context() as patch:
        for module, answers in ANSWERS[device_type].items():
            for name, answer in answers.items():
                patch.setattr(module, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "set_sync_debug_mode", lambda level: setattr(mode, "strict", level == "error"))
        patch.setattr(torch.cuda, "CUDAGraph", PretendGraph)
        patch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph.recording(mode))
        patch.setattr(torch.accelerator, "is_available", lambda: False)  # or a CUDA build of torch would pin batches
        patch.setattr(Tensor, "is_pinned", lambda self: True)
        patch.setattr(torch.autocast, "__init__", lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k))
        for ask in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            patch.setattr(torch, ask.__name__, lambda *_, ask=ask: ask("cpu"))
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_pretended_device)
        with mode:
            yield mode


if __name__ == "__main__":
    import monai  # noqa: F401  Libraries look for a GPU as they are imported.
    import torch._dynamo

    from medvit.commands import doctor

    doctor.SIDES["cuda"] = 32  # a GPU's size would take a CPU many minutes
    del sys.argv[0]
    with pretending():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
