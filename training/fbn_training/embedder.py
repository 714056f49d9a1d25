"""The whole network as it is deployed: pixels in, unit-length vectors out."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fbn_runtime.preprocessing import Preprocessing


class Embedder(nn.Module):
    """Maps `uint8` (N, H, W, 3) to `float32` (N, D), around a backbone from (N, 3, H, W) to (N, D).

    `mean` and `deviation` are per channel, for pixels scaled to [0, 1].
    """

    mean: Tensor
    gain: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        preprocessing: Preprocessing,
        mean: Sequence[float],
        deviation: Sequence[float],
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.preprocessing = preprocessing
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("gain", 1 / (255 * torch.tensor(deviation).view(1, 3, 1, 1)), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(self.standardise(images))
        return nn.functional.normalize(features.to(self.mean.dtype), dim=1)

    def standardise(self, images: Tensor) -> Tensor:
        """The backbone's input. TensorRT cannot transpose uint8, so the cast comes first."""
        return (images.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) * self.gain

    @torch.inference_mode()
    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """`forward` on arrays, as a runtime backend offers it."""
        return self(torch.tensor(pixels, device=self.mean.device)).float().cpu().numpy()
