from functools import cache

import pytest
import timm
import torch
from click.testing import CliRunner

from fbn_benchmarks.drawn_fish import KINDS, draw_folders
from fbn_export.bundling import make_bundle
from fbn_export.cli import main
from fbn_training.recipe import Recipe
from fbn_training.training import train


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return draw_folders(tmp_path_factory.mktemp("base"), list(KINDS)[:4], 24, size=32)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, base):
    path = tmp_path_factory.mktemp("trained") / "model.safetensors"
    train(base, Recipe(size=16, width=8, transforms="rot4", epochs=6), path)
    return path


@pytest.fixture(scope="session")
def bundle_file(checkpoint):
    path = checkpoint.with_name("exported.fbn")
    make_bundle(str(checkpoint)).bundle.save(path)
    return path


@pytest.fixture(scope="session")
def timm_bundle():
    """timm's own tiny test networks, with seeded weights in place of a download."""
    create = timm.create_model

    def seeded(name, pretrained, **options):
        torch.manual_seed(0)
        model = create(name, **options)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d | torch.nn.LayerNorm):  # some start at 0, hiding their branch
                torch.nn.init.uniform_(module.weight, 0.3, 1.7)
                torch.nn.init.normal_(module.bias, 0, 0.2)
        return model

    @cache
    def export(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(timm, "create_model", seeded)
            return make_bundle(f"timm:{name}", size=32)

    return export


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Runs `fbn-export` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
