import dataclasses
import re
from pathlib import Path

import pytest
import torch

from fbn_runtime.errors import FbnError
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import DetectorRecipe, Recipe


def load(tmp_path, content):
    path = tmp_path / "recipe.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Recipe.load(path)


def test_a_file_saved_by_notepad_is_read(tmp_path):
    recipe = load(tmp_path, '\ufeffarch = "resnet20"\r\n# a comment\r\nepochs = 3\r\ncrop = 1\r\n')
    assert recipe == Recipe(arch="resnet20", epochs=3, crop=1.0)


def test_matrices_stand_in_for_a_named_set(tmp_path):
    recipe = load(tmp_path, "transforms = [[[1,0,0],[0,1,0],[0,0,1]], [[-1,0,0],[0,-1,0],[0,0,1]]]")
    assert recipe.matrices() == Recipe(transforms="rot2").matrices()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epocs = 3", "no setting 'epocs'. The nearest is 'epochs'"),
        ("Learning-Rate = 0.1", "The nearest is 'learning_rate'"),
        ('epochs = "3"', "epochs is '3'; expected a whole number of at least 1"),
        ("epochs = 2.5", "expected a whole number"),
        ("epochs = true", "expected a whole number"),  # Python takes True for 1
        ("width = 64.0", "expected a whole number"),  # equal to the default, but of another type
        ("mirror = 1", "expected true or false"),
        ("crop = 1.5", "expected a number from 0.1 to 1"),
        ("gamma = nan", "gamma is nan"),
        ("gamma = inf", "gamma is inf"),
        ('arch = ["resnet20"]', "expected one of resnet8"),
        ('transforms = "rot3"', "one of none, rot2"),
        ("transforms = []", "one or more"),
        ("transforms = [[[1,0,0],[0,1,0],[0,0,1]], [[0,0,0],[0,1,0],[0,0,1]]]", "singular"),
        ("epochs = ", "is not TOML"),
        ("epochs = 3".encode("utf-16"), "is not TOML in UTF-8"),
    ],
)
def test_a_wrong_recipe_is_refused_with_its_name(tmp_path, content, message):
    with pytest.raises(FbnError, match=rf"recipe\.toml.*{re.escape(message)}"):
        load(tmp_path, content)


def test_larger_sets_get_fewer_epochs_but_more_steps():
    sizes = [20, 2_000, 30_000, 1_000_000]
    epochs = [Recipe().epochs_for(size) for size in sizes]
    work = [size * count for size, count in zip(sizes, epochs, strict=True)]
    assert epochs == sorted(epochs, reverse=True) and epochs[0] > epochs[-1]
    assert work == sorted(work)


def test_the_manual_lists_every_setting_with_its_default():
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    for setting in dataclasses.fields(Recipe):
        default = "" if setting.default is None else f"`{str(setting.default).lower()}`"
        assert f"| `{setting.name}` | {default}" in manual


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("benchmarks/recipes/*")), ids=lambda p: p.stem)
def test_every_published_recipe_describes_a_network(path):
    if path.name.startswith("detection"):
        assert DetectorRecipe.load(path).epochs
        return
    with torch.device("meta"):
        assert Architecture.of(Recipe.load(path)).build().preprocessing.size == Recipe.load(path).size
