"""Replaying a training pass as a CUDA graph.

A pass is many small kernels, which the host then launches as one. Recording costs one pass, and needs no compiler.
"""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from medvit.device.speed import total_memory
from medvit.engines.step import Samples, StepOutput

# A graph keeps its memory between steps, so a batch is recorded only if the GPU has this much for each voxel.
BYTES_PER_VOXEL = 12_000


class _Recording(NamedTuple):
    """A graph, and the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    samples: Samples
    output: StepOutput
    gradients: list[Tensor | None]


class Replayer:
    """Runs the first pass of each shape as usual, which chooses the kernels. It records the second, and replays that.

    Args:
        backpropagate: fills an output and the network's gradients from samples. What it does must depend on nothing
            but the samples' shapes and the modules' modes.
    """

    def __init__(
        self, backpropagate: Callable[[StepOutput, Samples], None], network: nn.Module, device: torch.device
    ) -> None:
        gc.collect()  # an earlier run's graph that was destroyed during a recording would spoil it
        self.backpropagate = backpropagate
        self.parameters = list(network.parameters())
        self.modules = list(network.modules())
        self.max_voxels = total_memory(device) // BYTES_PER_VOXEL
        self.recordings: dict[object, _Recording] = {}
        self._seen: set[object] = set()
        # Autograd ties each weight to the stream that first used it, and the default stream cannot record.
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()  # shared, since a step uses up what its graph wrote

    def __call__(self, output: StepOutput, samples: Samples) -> None:
        shapes = tuple(None if tensor is None else tensor.shape for tensor in samples)
        kind = shapes, tuple(module.training for module in self.modules)
        voxels = sum(images[:, 0].numel() for images in (samples.image, samples.context_image) if images is not None)
        if kind not in self._seen or voxels > self.max_voxels:
            self._seen.add(kind)
            return self._run_plainly(output, samples)
        if kind not in self.recordings:
            self.recordings[kind] = self._record(samples)
        self._replay(self.recordings[kind], output, samples)

    def _run_plainly(self, output: StepOutput, samples: Samples) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                self.backpropagate(output, samples)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, samples: Samples) -> _Recording:
        inputs = Samples._make(None if tensor is None else tensor.clone() for tensor in samples)
        output = StepOutput()
        graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self.backpropagate(output, inputs)
        return _Recording(graph, inputs, output, [parameter.grad for parameter in self.parameters])

    def _replay(self, recording: _Recording, output: StepOutput, samples: Samples) -> None:
        for target, source in zip(recording.samples, samples, strict=True):
            if target is not None and source is not None:
                target.copy_(source)
        recording.graph.replay()
        for parameter, gradient in zip(self.parameters, recording.gradients, strict=True):
            parameter.grad = gradient
        # A handler may keep what it is given, and the next replay overwrites the graph's own tensors.
        output.update(image=samples.image, label=samples.label, loss=recording.output["loss"].detach().clone())
        output.logits = lambda: recording.output.logits().detach().clone()
