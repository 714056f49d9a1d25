import re

import cv2
import numpy as np
import pytest
import timm
import torch
from click.testing import CliRunner

from fbn_benchmarks.drawn_fish import draw_folders
from fbn_runtime.console import quietly
from fbn_runtime.data.folders import class_folders
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.distillation import make_transfer_set, rendered
from fbn_training.classification.trainer import ClassifierTrainer
from fbn_training.cli import main
from fbn_training.data import augment
from fbn_training.data.footage import find_footage, read_footage
from fbn_training.data.photos import Photos
from fbn_training.distributed import ONE_PROCESS
from fbn_training.recipe import Recipe

KINDS = ["barred_orange", "spotted_blue", "spotted_yellow"]
TEACHER = "timm:test_resnet"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_teacher(monkeypatch, tmp_path):
    """timm's own tiny network at 32 px, with seeded weights in place of a download."""
    create = timm.create_model

    def seeded(name, pretrained, **options):
        torch.manual_seed(0)
        return create(name, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **options)

    monkeypatch.setattr(timm, "create_model", seeded)
    monkeypatch.setenv("FBN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return draw_folders(tmp_path_factory.mktemp("fish"), KINDS, 12, size=32)


@pytest.fixture
def footage(tmp_path):
    """Two photos, and a video of 2.5 seconds beside a broken one."""
    folder = draw_folders(tmp_path / "footage", ["new_fish"], 2, size=32)
    writer = cv2.VideoWriter(str(folder / "clip.AVI"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (32, 32))
    for _ in range(25):
        writer.write(cv2.imread(str(next(folder.rglob("*.jpg")))))
    writer.release()
    (folder / "broken.mp4").write_text("no video")
    return folder


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_teacher_and_student_see_the_same_views(base):
    small, large = (Photos.read(class_folders(base), Preprocessing(size)).pixels for size in (16, 32))
    student, teacher = (torch.cat(list(rendered(pixels, 1, Recipe(), CPU))) for pixels in (small, large))
    shrunk = teacher.view(-1, 16, 2, 16, 2, 3).mean((2, 4))
    assert (student - shrunk).abs().mean() < (student - shrunk.roll(1, 0)).abs().mean() / 4


def test_recolouring_changes_the_subject_and_keeps_the_mean():
    images = torch.full((8, 8, 8, 3), 120.0)
    images[:, 3:5, 3:5] = torch.tensor([170.0, 110, 100])
    changed = augment.recolour(images, torch.Generator().manual_seed(0))
    torch.testing.assert_close(changed.mean((1, 2)), images.mean((1, 2)))
    assert set(changed[:, 4, 4].argmax(1).tolist()) == {0, 1, 2}


def test_the_student_learns_the_teachers_answers(base):
    recipe = Recipe(size=16, width=16, epochs=25, batch_size=12, teacher=TEACHER, teacher_views=3)
    photos = Photos.read(class_folders(base), Preprocessing(16))
    transfer_set = make_transfer_set(recipe, photos, [], ONE_PROCESS, quietly)
    assert len(transfer_set.pixels) == len(transfer_set.targets) == 3 * 36
    trainer = ClassifierTrainer(recipe, photos.pixels, photos.labels, CPU, transfer_set=transfer_set)
    for _ in range(25):
        trainer.run_epoch()
    answers = trainer.model.imitation.map(trainer.embedder(torch.tensor(transfer_set.pixels[:])))
    targets = torch.tensor(transfer_set.targets).float()
    own, others = (torch.cosine_similarity(answers, each).mean() for each in (targets, targets.roll(20, 0)))
    assert own > others + 0.4


def test_footage_gives_its_photos_and_a_frame_a_second(footage, caplog):
    images = list(read_footage(find_footage([footage]), Preprocessing(16), quietly))
    assert len(images) == 2 + 3 and "broken.mp4" in caplog.text
    assert min(np.abs(images[2].astype(int) - photo).mean() for photo in images[:2]) < 8  # still RGB


def test_the_command_distils_and_asks_the_teacher_once(base, footage, tmp_path):
    (tmp_path / "small.toml").write_text("size = 16\nwidth = 8\nepochs = 1\nteacher_views = 2")
    arguments = ["--data", base, "--recipe", "small.toml", "--teacher", TEACHER, "--unlabelled", footage]
    first = run(*arguments)
    assert first.exit_code == 0 and "broken.mp4" in first.stderr
    answers = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache/teacher").iterdir()}
    assert sorted(len(np.load(path)) for path in answers) == [5, 5, 33, 33]
    assert Checkpoint.load("model.safetensors").run["recipe"]["teacher"] == TEACHER

    run(*arguments, "--out", "again.safetensors")
    assert answers == {path: path.stat().st_mtime_ns for path in (tmp_path / "cache/teacher").iterdir()}
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
    assert "other unlabelled footage (4 files then, 0 now)" in run("--data", base, "--resume").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--teacher", "resnet18"], "expected timm:NAME"),
        (["--teacher", "timm:no_such_net"], "timm has no model"),
        (["--unlabelled", "footage"], "Add --teacher"),
        (["--teacher", TEACHER, "--unlabelled", "missing"], "nothing at missing"),
        (["--teacher", TEACHER, "--unlabelled", "empty"], "no photos or videos in empty"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(base, footage, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    result = run("--data", base, *arguments)
    assert result.exit_code == 1 and re.fullmatch(f"Error: .*{message}.*", result.stderr.splitlines()[-1])
    assert not list(tmp_path.glob("model*"))
