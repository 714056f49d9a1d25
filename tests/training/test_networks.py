import numpy as np
import pytest
import torch

from fbn_training.models.resnet import Architecture
from fbn_training.recipe import LAYOUTS, TRANSFORM_SETS, Recipe


def build(**settings):
    """In eval mode, with batch-norm statistics that have left their starting values."""
    torch.manual_seed(0)
    recipe = Recipe(**{"width": 8, "size": 16, **settings})
    embedder = Architecture.of(recipe).build()
    pixels = np.random.default_rng(0).integers(0, 256, (2, recipe.size, recipe.size, 3), np.uint8)
    assert embedder(torch.tensor(pixels)).shape == (2, Architecture.of(recipe).embedding_width)
    return embedder.eval(), pixels


@pytest.mark.parametrize(
    ("arch", "layers"), [("resnet8", 8), ("resnet14", 14), ("resnet20", 20), ("resnet18", 18), ("resnet12", 13)]
)
def test_a_network_is_as_deep_as_its_name(arch, layers):
    embedder, _ = build(arch=arch)
    convolutions = [weight for weight in embedder.parameters() if weight.shape[2:] == (3, 3)]
    assert len(convolutions) + 1 == layers  # the name counts the classifier, except for ResNet-12's


@pytest.mark.parametrize("transforms", TRANSFORM_SETS)
def test_the_embedding_depends_on_every_weight(transforms):
    embedder, pixels = build(transforms=transforms)
    embeddings = embedder.train()(torch.tensor(pixels))
    (embeddings * torch.randn_like(embeddings)).sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in embedder.parameters())


def test_banks_of_eight_hold_an_eighth_of_the_weights_of_a_plain_network():
    plain, banked = (
        sum(weight.numel() for weight in build(width=16, transforms=name)[0].parameters()) for name in ("none", "rot8")
    )
    assert plain == 8 * banked


@pytest.mark.parametrize("arch", LAYOUTS)
@pytest.mark.parametrize("size", [16, 21, 84], ids=["even", "odd", "halved-twice-to-odd"])
def test_an_invariant_network_cannot_see_a_quarter_turn(arch, size):
    embedder, pixels = build(arch=arch, size=size, transforms="rot4", invariant=True)
    turned = np.rot90(pixels, axes=(1, 2)).copy()
    np.testing.assert_allclose(embedder.embed(turned), embedder.embed(pixels), atol=1e-6)
    assert np.abs(embedder.embed(pixels[:, ::-1].copy()) - embedder.embed(pixels)).max() > 1e-4


def test_a_quarter_turn_only_reorders_an_embedding_that_keeps_orientations():
    embedder, pixels = build(transforms="rot4", invariant=False)
    upright, turned = embedder.embed(pixels), embedder.embed(np.rot90(pixels, axes=(1, 2)).copy())
    np.testing.assert_allclose(np.sort(turned), np.sort(upright), atol=1e-6)
    assert np.abs(turned - upright).max() > 1e-4


@pytest.mark.parametrize(
    ("transforms", "asked", "form"),
    [
        ("rot8", None, "filters"),
        ("rot8", "features", "features"),
        ("scales", None, "features"),
        ("none", None, None),
    ],
)
def test_the_form_of_the_banks_is_spelt_out(transforms, asked, form):
    assert Architecture.of(Recipe(transforms=transforms, form=asked)).form == form


@pytest.mark.parametrize(
    ("settings", "views"),
    [
        ({"transforms": "none"}, 6),
        ({"transforms": "rot4", "invariant": False}, 6),
        ({"transforms": "rot4"}, 2),
        ({"transforms": "dihedral"}, 1),
        ({"transforms": "none", "upright": True}, 2),
        ({"transforms": "mirror", "upright": True}, 1),
        ({"transforms": "none", "upright": True, "mirror": False}, 1),
    ],
)
def test_only_views_that_matter_are_embedded(settings, views):
    assert Architecture.of(Recipe(**settings)).preprocessing.views == views
