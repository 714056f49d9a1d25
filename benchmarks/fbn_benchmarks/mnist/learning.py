"""The paper's four-layer network, and how it is shown digits and trained. A bank and its plain twin share all this."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fbn_benchmarks.mnist.digits import Digits, resample
from fbn_runtime.console import Progress
from fbn_training.loop.muon import Muon
from fbn_training.loop.optimisers import fast_dtype, mixed_precision

CHANNELS, HIDDEN = (32, 64, 128, 256), 128
BLUR = 0.8  # pixels; it hides the pixel grid, which neither turns nor shrinks with a digit
BATCH, WARM_UP = 64, 20
FILTER_RATE, OTHER_RATE, WEIGHT_DECAY = 0.02, 0.005, 0.02


@dataclass(frozen=True)
class Design:
    """Digits are framed at `size` pixels and pooled by "max" or "mean".

    In training they are moved by up to `shift` pixels, and with `thinning` their strokes are worn down at random.
    They are never scaled, flipped or turned.
    """

    size: int
    pooling: str
    shift: float
    thinning: bool

    def network(self) -> nn.Sequential:
        """Windows lie symmetrically on odd and even maps alike, so that flips and quarter turns stay exact."""
        layers, inputs = nn.Sequential(), 1
        window = (3, 2, 1) if self.size % 2 else (2, 2, 0)
        for outputs in CHANNELS:
            steps = [nn.BatchNorm2d(outputs), nn.ReLU()]
            if outputs != CHANNELS[-1]:
                steps = [nn.MaxPool2d(*window), *steps] if self.pooling == "max" else [*steps, nn.AvgPool2d(*window)]
            layers.extend([nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *steps])
            inputs = outputs
        # A mean over the last map would fade with a digit's area.
        layers.extend([nn.AdaptiveMaxPool2d(1), nn.Flatten()])
        return layers.extend([nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10)])

    def frame(self, images: Tensor) -> Tensor:
        """(N, 1, 28, 28) to (N, 1, size, size): with a margin, and blurred."""
        return _blurred(functional.interpolate(functional.pad(images, [2] * 4), self.size, mode="bilinear"), BLUR)

    def view(self, images: Tensor) -> Tensor:
        """`frame`, for training."""
        if self.thinning:  # blurred, a stroke is brightest along its middle
            level = 0.9 * torch.rand(len(images), 1, 1, 1, device=images.device)
            images = images * ((_blurred(images, 1) - level) / 0.15).clamp(0, 1)
        moves = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
        moves[:, :, 2].uniform_(-self.shift / 16, self.shift / 16)
        return resample(self.frame(images), moves)


def _blurred(images: Tensor, deviation: float) -> Tensor:
    """By a Gaussian, and then brightened until the brightest pixel is 1."""
    places = torch.arange(images.shape[-1], device=images.device)
    weights = torch.exp(-(((places[:, None] - places) / deviation) ** 2) / 2)
    weights *= weights > 1e-6  # denormal numbers are slow
    images = weights @ images @ weights
    return images / images.amax((2, 3), keepdim=True).clamp_min(0.01)


def train(network: nn.Module, design: Design, digits: Digits, epochs: int, progress: Progress) -> None:
    """By cross-entropy, with Muon for the filters. Leaves `network` in eval mode, on the digits' device."""
    device, batch = digits.images.device, min(BATCH, len(digits.labels))
    network.to(device).to(memory_format=torch.channels_last).train()
    filters, others = ([each for each in network.parameters() if (each.ndim == 4) == wanted] for wanted in (1, 0))
    optimisers = [Muon(filters, FILTER_RATE, WEIGHT_DECAY, fast_dtype(device)), torch.optim.Adam(others, OTHER_RATE)]
    whole = len(digits.labels) // batch * batch
    order = torch.cat([torch.randperm(len(digits.labels))[:whole] for _ in range(epochs)]).view(-1, batch)
    for step, rows in enumerate(progress(order, "Training", len(order))):
        images = design.view(digits.images[rows]).contiguous(memory_format=torch.channels_last)
        with mixed_precision(device):
            loss = functional.cross_entropy(network(images), digits.labels[rows])
        loss.backward()
        for optimiser, rate in zip(optimisers, (FILTER_RATE, OTHER_RATE), strict=True):
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / WARM_UP, 1) * (1 - step / len(order))
            optimiser.step()
            optimiser.zero_grad()
    network.eval()


@torch.no_grad()
def examine(network: nn.Module, design: Design, digits: Digits) -> tuple[float, Tensor]:
    """The accuracy in per cent, and the features (N, D) that the perceptron reads."""
    features: list[Tensor] = []
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Linear))
    with first.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        answers = torch.cat([network(design.frame(images)).argmax(1) for images in digits.images.split(BATCH)])
    return round(100 * (answers == digits.labels).double().mean().item(), 2), torch.cat(features).cpu()
