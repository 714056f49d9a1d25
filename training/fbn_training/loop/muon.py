"""Muon (Jordan et al. 2024): momentum whose update is made orthogonal, so rare directions learn as fast.

`torch.optim.Muon` takes only matrices, one at a time. This takes filters, and all of one shape at once.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """For weights (out, ...), each read as a matrix with a row per filter. `dtype` is for the iteration."""

    def __init__(self, weights: Iterable[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                gradients = torch.stack([weight.grad for weight in weights]).flatten(2)
                state = self.state[weights[0]]  # holds the momentum of the whole stack
                if not state:
                    state["momentum"] = torch.zeros_like(gradients)
                state["momentum"].lerp_(gradients, 1 - group["momentum"])
                nesterov = gradients.lerp_(state["momentum"], group["momentum"])
                updates = orthogonalised(nesterov.to(self.dtype)).to(gradients.dtype)
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, updates.reshape(-1, *shape).unbind(), alpha=-group["lr"])


def orthogonalised(matrices: Tensor) -> Tensor:
    """(N, rows, columns) with its singular vectors kept and its singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(4):  # Newton-Schulz, with the quintic that grows small singular values fastest
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
