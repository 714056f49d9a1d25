"""The optimisers of one run, on one schedule, and the number format that its steps are fastest in."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fbn_training.loop.muon import Muon
from fbn_training.recipe import DetectorRecipe, Recipe
from fbn_training.tensor_file import prefixed, section

Weights = Sequence[nn.Parameter]

ADAM_RATIO, PRETRAINED_RATIO = 0.15, 0.04  # of the learning rate
WARM_UP, COOL_DOWN = 0.05, 0.7  # shares of the run in which the learning rate rises from, and falls to, zero


class Optimisers:
    """Muon for the `hidden` layers' weights, AdamW for `pretrained` ones, and Adam for all `others`."""

    def __init__(
        self, recipe: Recipe | DetectorRecipe, hidden: Weights, others: Weights, pretrained: Weights = ()
    ) -> None:
        rate = recipe.learning_rate
        self._optimisers = {
            "muon": Muon(hidden, rate, recipe.weight_decay, fast_dtype(hidden[0].device)),
            "adam": torch.optim.Adam(others, ADAM_RATIO * rate, fused=True),
        }
        if pretrained:
            self._optimisers["backbone"] = torch.optim.AdamW(pretrained, PRETRAINED_RATIO * rate, fused=True)

    def set_rate(self, done: float) -> None:
        """`done` is the share of the run that has passed."""
        factor = min(done / WARM_UP, 1, (1 - done) / COOL_DOWN)
        for optimiser in self._optimisers.values():
            optimiser.param_groups[0]["lr"] = factor * optimiser.defaults["lr"]

    def step(self) -> None:
        for optimiser in self._optimisers.values():
            optimiser.step()
            optimiser.zero_grad()

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, optimiser in self._optimisers.items():
            for index, tensors in optimiser.state_dict()["state"].items():
                state |= prefixed(f"{name}.{index}", tensors)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, optimiser in self._optimisers.items():
            saved = optimiser.state_dict()
            for index, weight in enumerate(optimiser.param_groups[0]["params"]):
                saved["state"][index] = {
                    # A file holds tensors contiguous, and a fused optimiser takes them to be laid out like the weight.
                    key: torch.empty_like(weight).copy_(tensor) if tensor.shape == weight.shape else tensor
                    for key, tensor in section(f"{name}.{index}", state).items()
                }
            optimiser.load_state_dict(saved)


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. It has float32's range, so gradients need no scaling."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    dtype = fast_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
