"""The plugin's kernels against cuDNN, on PyTorch's buffers, for a GPU that has no TensorRT."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from fbn_benchmarks.latency.race import Contender, NotRun, Race
from fbn_plugins.bank import Bank
from fbn_plugins.convolution import Convolution
from fbn_training.layers import kernels


def race(bank: Bank, width: int, side: int, batch: int, layers: int) -> Race:
    """A stack of 3×3 rotation banks with bias and ReLU, in FP16. Each contender is one CUDA graph."""
    if not torch.cuda.is_available():
        raise NotRun("PyTorch finds no NVIDIA GPU.")
    rng, count, (whole,) = np.random.default_rng(0), width // bank.copies, bank.whole()
    maps, bias = _upload(rng.normal(size=(batch, width, side, side))), torch.zeros(width).half().cuda()
    filters = rng.normal(0, (2 / 9 / width) ** 0.5, (layers, count, width, 3, 3))

    def by_kernel(fourier: bool, input: Tensor, weight: Tensor) -> Tensor:
        output = torch.empty_like(input)
        addresses = (input.data_ptr(), weight.data_ptr(), bias.data_ptr(), 0, output.data_ptr())
        layer = Convolution(bank, count, count, "float16", "hwc8", relu=True, fourier=fourier)
        kernels.submit(layer.launch(addresses, batch, side, side), input.device)
        return output

    def by_cudnn(input: Tensor, weight: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(input, weight, bias, (1, 1), (1, 1), (1, 1), 1)

    canonical, folded = list(map(_upload, filters)), [_upload(whole.expand(each)) for each in filters]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        fourier = _captured("fbn, Fourier kernel", partial(by_kernel, True), maps, canonical)
        direct = _captured("fbn, direct kernel", partial(by_kernel, False), maps, canonical)
        cudnn = _captured("cuDNN, folded", by_cudnn, maps, folded)
    return Race(fourier, [direct, cudnn], tolerance=1e-2, images=batch)


def _upload(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to("cuda", torch.float16, memory_format=torch.channels_last)


def _captured(name: str, layer: Callable[[Tensor, Tensor], Tensor], maps: Tensor, weights: list[Tensor]) -> Contender:
    stack = partial(reduce, layer, weights, maps)
    stack()  # compiling and tuning cannot be captured
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = stack()

    def run(_: None, operands: object = stack) -> None:  # the graph holds only their addresses
        graph.replay()
        torch.cuda.synchronize()

    size = sum(weight.nbytes for weight in weights)
    return Contender(name, run, probe=lambda: output.float().cpu().numpy(), memory=lambda: size)
