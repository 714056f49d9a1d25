"""Random views of whole batches, made on the device that holds the photos."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

PATCH_SIDES = (0.25, 0.7)  # the least and the most, as shares of an image's


@dataclass(frozen=True)
class Augmentation:
    """A view keeps at least `crop` of each side, turns by up to `rotation` degrees and may be mirrored.

    Its brightness, contrast and saturation change by factors up to exp(`colour`). A square of up to `erase`
    of its side is blanked.
    """

    crop: float
    rotation: float
    mirror: bool
    colour: float
    erase: float = 0

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """The parameters of `count` views, a row each. Drawn an epoch at a time, which keeps steps short."""
        zoom, aspect, turn, side, x, y, *colours = torch.rand(12, count, generator=generator) * 2 - 1
        slack = 1 - self.crop
        zoom = 1 + slack * (2 * zoom - 1) / 3  # from `crop` to a little more than the whole frame
        aspect = (aspect * slack / 2).exp()
        width, height = zoom * aspect, zoom / aspect
        x, y = (shift * ((1 - extent).abs() + slack / 4) for shift, extent in ((x, width), (y, height)))
        if self.mirror:
            width = width.copysign(side)
        turn = turn * math.radians(self.rotation)
        affine = [width * turn.cos(), -height * turn.sin(), x, width * turn.sin(), height * turn.cos(), y]

        saturation, contrast, brightness, *cast = (colour * self.colour for colour in colours)
        gains = [brightness + channel / 4 for channel in cast]
        parameters = [*affine, *(value.exp() for value in (saturation, 1.5 * contrast, *gains))]
        if self.erase:
            hole_x, hole_y, reach = torch.rand(3, count, generator=generator)
            parameters += [hole_x, hole_y, reach.sqrt() * self.erase / 2]
        return torch.stack(parameters, dim=1)


def apply(pixels: Tensor, views: Tensor) -> Tensor:
    """uint8 (N, H, W, 3) and N rows of `Augmentation.draw` to float32 (N, H, W, 3), from 0 to 255."""
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    grid = functional.affine_grid(views[:, :6].view(-1, 2, 3), list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    saturation, contrast, gains = views[:, 6:11, None, None].split([1, 1, 3], dim=1)
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    if views.shape[1] > 11:
        x, y, reach = views[:, 11:, None, None].split(1, dim=1)
        places = torch.linspace(0, 1, images.shape[2], device=images.device)
        contrast = contrast * (((places - x).abs() >= reach) | ((places[:, None] - y).abs() >= reach))
    images = images.mean((2, 3), keepdim=True).lerp(images, contrast)
    return (images * gains).clamp_(0, 255).permute(0, 2, 3, 1).contiguous()


def shifted(views: Tensor, most: int, size: int, generator: torch.Generator) -> Tensor:
    """Rows of `Augmentation.draw`, each moved by up to `most` whole pixels, which blurs nothing."""
    pixels = torch.randint(-most, most + 1, (len(views), 2), generator=generator)
    return views.index_add(1, torch.tensor([2, 5]), 2 * pixels / size)


def draw_patches(count: int, probability: float, size: int, generator: torch.Generator) -> Tensor:
    """For `cutmix`: the left, top and side of a square in each of `count` images, in pixels. A side may be 0."""
    left, top, side, luck = torch.rand(4, count, generator=generator)
    least, most = torch.tensor(PATCH_SIDES)
    side = (size * least.lerp(most, side)).round() * (luck < probability)
    return torch.stack([(left * (size - side)).round(), (top * (size - side)).round(), side], dim=1)


def cutmix(images: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
    """CutMix (Yun et al. 2019): each of (N, H, W, 3) with a square of the one before it, and that square's share."""
    left, top, side = patches[:, :, None].unbind(1)
    places = torch.arange(images.shape[1], device=images.device)
    rows, columns = ((start <= places) & (places < start + side) for start in (top, left))
    inside = rows[:, :, None] & columns[:, None]
    return torch.where(inside[..., None], images.roll(1, 0), images), inside.float().mean((1, 2))


def recolour(images: Tensor, generator: torch.Generator) -> Tensor:
    """Give the subjects of float32 (N, H, W, 3) other hues, and swap light and dark in a third of them.

    Colours turn about each image's mean, so its background, which sets that mean, changes least.
    """
    turn, chroma, swap = torch.rand(3, len(images), 1, 1, generator=generator)
    grey, cross = torch.full((3, 3), 1 / 3), (torch.eye(3).roll(1, 0) - torch.eye(3).roll(1, 1)) / math.sqrt(3)
    hue = (torch.eye(3) - grey) * (math.tau * turn).cos() + cross * (math.tau * turn).sin()
    matrices = grey * torch.where(swap < 1 / 3, -1, 1) + hue * (1.5 * chroma - 0.6).exp()
    mean = images.mean((1, 2), keepdim=True)
    return (mean + torch.einsum("nhwc,ndc->nhwd", images - mean, matrices.to(images.device))).clamp_(0, 255)
