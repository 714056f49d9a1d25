"""Our CUDA kernels, on PyTorch's tensors and its current stream."""

from typing import NamedTuple

import torch
from torch import Tensor

from fbn_plugins import mixing
from fbn_plugins.bank import Bank
from fbn_plugins.convolution import Convolution
from fbn_plugins.launch import CudaError, Launch
from fbn_runtime.errors import FbnError

TYPES = {torch.float32: "float32", torch.float16: "float16"}


class Sparse(NamedTuple):
    """A matrix in compressed rows."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    exact_values: Tensor  # in float64


def serve(tensor: Tensor) -> bool:
    """Whether `tensor` is where the kernels run."""
    return tensor.is_cuda


def mix(matrix: Sparse, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix` times contiguous `rows`, in `dtype` if the kernel has that type, else in float32."""
    rows = rows if rows.dtype in TYPES else rows.float()
    mixed = rows.new_empty(len(matrix.starts) - 1, rows.shape[1], dtype=dtype if dtype in TYPES else torch.float32)
    addresses = [tensor.data_ptr() for tensor in (rows, mixed, matrix.starts, matrix.columns, matrix.values)]
    submit(mixing.mix(TYPES[rows.dtype], TYPES[mixed.dtype], addresses, *mixed.shape), rows.device)
    return mixed


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, bank: Bank, output: Tensor) -> Tensor:
    """Fill `output`. It and `input` are channels-last."""
    operands = [input, weight.to(input.dtype).permute(0, 2, 3, 1).contiguous()]
    # The kernel loads 16 aligned bytes at once, and a view can start anywhere.
    operands = [tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in operands]
    bias = None if bias is None else bias.to(input.dtype).contiguous()
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*operands, bias, None, output)]
    batch, channels, height, width = input.shape
    layer = Convolution(bank, channels // bank.groups, len(weight), TYPES[input.dtype], "channels_last")
    if batch:
        submit(layer.launch(addresses, batch, height, width), input.device)
    return output


def submit(launch: Launch, device: torch.device) -> None:
    try:
        from fbn_plugins import driver

        with torch.cuda.device(device):
            driver.use_device(device.index)
            driver.submit(launch, torch.cuda.current_stream().cuda_stream)
    except (ImportError, CudaError) as error:
        raise FbnError(f"The filter-bank kernels, which need cuda-bindings and NVRTC, cannot run: {error}") from error
