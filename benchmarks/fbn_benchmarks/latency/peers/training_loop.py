"""The usual PyTorch loop: torchvision transforms in DataLoader workers, autocast, and fused SGD."""

import os

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from fbn_training.loop.losses import Objective
from fbn_training.loop.optimisers import mixed_precision
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe


class EagerLoop:
    def __init__(self, architecture: Architecture, classes: int, photos: int, device: torch.device) -> None:
        self.device = device
        self.network = architecture.build().to(device)
        self.objective = Objective(architecture, Recipe(), classes, photos).to(device)
        parameters = [*self.network.parameters(), *self.objective.parameters()]
        self.optimiser = torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=5e-4, fused=True)

    def step(self, pixels: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        with mixed_precision(self.device):
            embeddings = self.network(pixels)
        loss = self.objective(embeddings, labels, rows)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()

    def epoch(self, loader: DataLoader) -> Tensor:
        batches = ([part.to(self.device, non_blocking=True) for part in batch] for batch in loader)
        return torch.stack([self.step(*batch) for batch in batches]).mean()


class _Views(Dataset):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray, recipe: Recipe) -> None:
        self.pixels, self.labels = pixels, labels
        bilinear = transforms.InterpolationMode.BILINEAR
        self.transform = transforms.Compose(
            [
                transforms.RandomAffine(recipe.rotation, (0.1, 0.1), (0.9, 1 / recipe.crop), None, bilinear),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(recipe.colour, recipe.colour, recipe.colour),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int, int]:
        return np.array(self.transform(Image.fromarray(self.pixels[row]))), self.labels[row], row


def pillow_loader(pixels: np.ndarray, labels: np.ndarray, recipe: Recipe, device: torch.device) -> DataLoader:
    return DataLoader(
        _Views(pixels, labels, recipe),
        recipe.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=min(os.cpu_count() or 1, 8),
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )
