from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from fbn_benchmarks.cli import main
from fbn_benchmarks.pictures.activation import activation_maps
from fbn_benchmarks.pictures.drawing import filter_bank
from fbn_runtime.errors import FbnError
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.whitening import unit
from fbn_training.checkpoint import Checkpoint
from fbn_training.layers import FilterBankConv2d
from fbn_training.recipe import Recipe
from fbn_training.training import train
from fbn_training.transforms import named
from tests.bundles import BASE, save_photos


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for name in BASE[:3]:
        save_photos(root / "data" / name, name, 6)
    train(root / "data", Recipe(size=16, width=16, epochs=1, transforms="rot4"), root / "model.safetensors")
    return root


@pytest.mark.parametrize(
    "arguments", [["tsne", "--data", "data"], ["filters"], ["activation", "data", "--photos", "2"]]
)
def test_each_picture_is_drawn(trained, monkeypatch, arguments):
    monkeypatch.chdir(trained)
    assert CliRunner().invoke(main, ["picture", *arguments], catch_exceptions=False).exit_code == 0
    assert np.asarray(Image.open(Path(f"{arguments[0]}.png"))).std() > 5


def test_activation_maps_add_up_to_the_heads_own_score_and_turn_with_the_photo(trained):
    checkpoint = Checkpoint.load(trained / "model.safetensors")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    names, maps = activation_maps(checkpoint, pixels)
    head, embeddings = Head.from_base(checkpoint.base), checkpoint.embedder.embed(pixels)
    whitening, rows = head.calibration.whitening, np.stack([head.table.row(name) for name in names])
    offset = rows @ whitening.matrix @ whitening.centre
    scale = np.linalg.norm((unit(embeddings**whitening.power) - whitening.centre) @ whitening.matrix.T, axis=1)
    expected = [decision.top[0].score for decision in head.decide(embeddings)]
    np.testing.assert_allclose((maps.mean((1, 2)) - offset) / scale, expected, atol=1e-3)
    turned = activation_maps(checkpoint, np.rot90(pixels, 1, (1, 2)).copy())[1]
    assert maps.std((1, 2)).min() > 0
    np.testing.assert_allclose(turned, np.rot90(maps, 1, (1, 2)), atol=1e-2 * np.abs(maps).max())


def test_a_bank_is_drawn_with_a_row_for_each_transform():
    rows = filter_bank(FilterBankConv2d(3, 1, 3, named("rot4"), lifting=True)).axes
    assert [row.get_ylabel() for row in rows] == ["as learnt", "90°", "180°", "270°"]
    np.testing.assert_allclose(rows[1].images[0].get_array(), np.rot90(rows[0].images[0].get_array(), -1), atol=1e-6)
    with pytest.raises(FbnError, match="no filter bank"):
        filter_bank(torch.nn.Conv2d(3, 3, 3))
