"""Pretrained timm backbones, with the preprocessing that their weights expect."""

import difflib

import numpy as np
import timm
import torch
from timm.data import resolve_model_data_config
from timm.models import parse_model_name
from torch import Tensor, nn

from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.embedder import Embedder

LARGEST_DEFAULT_SIZE = 384  # weights made for more, such as DINOv2's 518 px, run at 224 unless told otherwise
CENTRE_SPREAD = 0.3  # of the frame's side; the middle of an edge still weighs a third as much as the centre


class PooledFeatures(nn.Module):
    """A timm model's pooled features, from before any layers that only serve its classifier.

    A convolutional network's last map is pooled with more weight on its middle, where the subject of a photo
    tends to be. A transformer pools in its own way.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.forward_features(images)  # type: ignore[operator]
        if features.ndim == 4 and features.shape[1] == self.model.num_features:
            return (features * _centre_weights(features.shape[2]).to(features)).mean((2, 3))
        return self.model.forward_head(features, pre_logits=True)  # type: ignore[operator]


def _centre_weights(side: int) -> Tensor:
    """A Gaussian bell over (side, side), with mean 1."""
    bell = np.exp(-0.5 * ((np.arange(side) + 0.5 - side / 2) / (CENTRE_SPREAD * side)) ** 2)
    return torch.tensor(np.outer(bell, bell) / bell.mean() ** 2, dtype=torch.float32)


def load_pretrained(name: str, size: int | None = None) -> Embedder:
    """`name` is as timm takes it; its weights are downloaded once, to Hugging Face's cache."""
    if parse_model_name(name)[0] is None and not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_pretrained(), 1)
        raise FbnError(f"timm has no model {name!r}." + (f" Did you mean timm:{nearest[0]}?" if nearest else ""))
    model = _create(name)
    config = resolve_model_data_config(model)
    native = config["input_size"][-1]
    if size is None:
        size = native if native <= LARGEST_DEFAULT_SIZE else 224
    preprocessing = Preprocessing(size, config["interpolation"])
    if model.pretrained_cfg.get("fixed_input_size") and size != native:  # type: ignore[union-attr, operator]
        model = _create(name, img_size=size)
        # A patch embedding would drop the rest of the frame without a word.
        patch = getattr(getattr(model, "patch_embed", None), "patch_size", None) or (1,)
        if size % patch[0]:
            raise FbnError(f"timm:{name} cannot take {size} px; expected a multiple of {patch[0]}.")

    embedder = Embedder(PooledFeatures(model), preprocessing, config["mean"], config["std"]).eval()
    try:
        with torch.no_grad():
            embedder(torch.zeros(1, size, size, 3, dtype=torch.uint8))
    except (AssertionError, RuntimeError) as error:
        raise FbnError(f"timm:{name} cannot take {size} px ({error}). Its weights expect {native}.") from error
    return embedder


def _create(name: str, **options: int) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **options)  # type: ignore[arg-type]
    except Exception as error:  # timm, the hub and its HTTP client each have their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FbnError(f"timm:{name} cannot be loaded: {cause}") from error
