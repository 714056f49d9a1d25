"""Pretrained timm backbones, with the preprocessing that their weights expect."""

import difflib
from typing import Any

import numpy as np
import timm
import torch
from timm.data import resolve_model_data_config
from timm.models import Eva, VisionTransformer, parse_model_name
from torch import Tensor, nn

from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.embedder import Embedder

LARGEST_DEFAULT_SIZE = 384  # weights made for more, such as DINOv2's 518 px, run at 224 unless told otherwise


class PooledFeatures(nn.Module):
    """A timm model's last map, pooled before any layers that only serve its classifier."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.forward_features(images)
        if features.ndim == 4 and features.shape[1] == self.model.num_features:
            return _pool_centre(features, spread=0.3)
        return self.model.forward_head(features, pre_logits=True)


class PooledTokens(PooledFeatures):
    """A transformer's own summary of the frame, beside the pooled patches of three of its later blocks."""

    def forward(self, images: Tensor) -> Tensor:
        depth = len(self.model.blocks)
        blocks = sorted({depth - 1 - depth * sixths // 6 for sixths in range(3)})
        tokens, maps = self.model.forward_intermediates(images, indices=blocks, norm=True)
        parts = [self.model.forward_head(tokens, pre_logits=True), *(_pool_centre(each, spread=0.2) for each in maps)]
        return torch.cat([nn.functional.normalize(part, dim=1) for part in parts], dim=1)


def _pool_centre(maps: Tensor, spread: float) -> Tensor:
    """Average (N, C, side, side) under a Gaussian bell, since a photo's subject tends to be near its middle.

    `spread` is the bell's deviation, as a share of the side.
    """
    side = maps.shape[2]
    bell = np.exp(-0.5 * ((np.arange(side) + 0.5 - side / 2) / (spread * side)) ** 2)
    weights = torch.tensor(np.outer(bell, bell) / bell.mean() ** 2, dtype=torch.float32)
    return (maps * weights.to(maps)).mean((2, 3))


def load_pretrained(name: str, size: int | None = None) -> Embedder:
    """`name` is as timm takes it; its weights are downloaded once, to Hugging Face's cache."""
    if parse_model_name(name)[0] is None and not timm.is_model(name):
        nearest = _nearest(name)
        raise FbnError(f"timm has no model {name!r}." + (f" Did you mean timm:{nearest[0]}?" if nearest else ""))
    model = create_model(name, num_classes=0)
    config = resolve_model_data_config(model)
    native = config["input_size"][-1]
    if size is None:
        size = native if native <= LARGEST_DEFAULT_SIZE else 224
    preprocessing = Preprocessing(size, config["interpolation"])
    if model.pretrained_cfg.get("fixed_input_size") and size != native:  # type: ignore[union-attr, operator]
        model = create_model(name, num_classes=0, img_size=size)
        # A patch embedding would drop the rest of the frame without a word.
        patch = getattr(getattr(model, "patch_embed", None), "patch_size", None) or (1,)
        if size % patch[0]:
            raise FbnError(f"timm:{name} cannot take {size} px; expected a multiple of {patch[0]}.")

    pooled = PooledTokens(model) if isinstance(model, VisionTransformer | Eva) else PooledFeatures(model)
    embedder = Embedder(pooled, preprocessing, config["mean"], config["std"]).eval()
    try:
        with torch.no_grad():
            embedder(torch.zeros(1, size, size, 3, dtype=torch.uint8))
    except (AssertionError, RuntimeError) as error:
        raise FbnError(f"timm:{name} cannot take {size} px ({error}). Its weights expect {native}.") from error
    return embedder


def _nearest(name: str) -> list[str]:
    """Of its own family if it begins one's name. Tags are left out, as their lengths would swamp the likeness."""
    wanted, models = name.partition(".")[0].lower(), timm.list_models(pretrained=True)
    names = list(dict.fromkeys(model.partition(".")[0] for model in models))
    family = [each for each in names if each.startswith(wanted)]
    return difflib.get_close_matches(wanted, family or names, 1, 0 if family else 0.6)


def create_model(name: str, pretrained: bool = True, **options: Any) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm, the hub and its HTTP client each have their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FbnError(f"timm:{name} cannot be loaded: {cause}") from error
