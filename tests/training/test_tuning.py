"""`fbn-train --from`, from the checkpoint to the device."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from fbn_benchmarks.drawn_fish import draw_folders
from fbn_export.bundling import make_bundle
from fbn_runtime import Recognizer
from fbn_runtime.data.folders import class_folders
from fbn_runtime.gallery import Gallery, photos
from fbn_runtime.head.fitting import fit_base
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.session import open_session
from fbn_training.cli import main
from fbn_training.compressing.shots import balanced
from fbn_training.recipe import Recipe

BASE = ["barred_orange", "spotted_blue", "spotted_yellow", "striped_red"]
NEW = ["new_fish", "spotted_red"]
TUNE = ("--from", "model.safetensors", "--shots")
TUNED = "model.tuned.safetensors"
RECIPE = 'arch = "resnet8"\nsize = 16\nwidth = 16\nepochs = 12\nbatch_size = 16\nhold_out = 0\n'


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuning")
    draw_folders(root / "base", BASE, 16, seed=0, size=32)
    draw_folders(root / "shots", NEW, 5, seed=1, size=32)
    draw_folders(root / "queries", BASE + NEW, 8, seed=2, size=32)
    (root / "r.toml").write_text(RECIPE)
    result = run(
        "--data", root / "base", "--recipe", root / "r.toml", "--implanting", "--out", root / "model.safetensors"
    )
    assert result.exit_code == 0
    return root


@pytest.fixture
def old(trained, tmp_path, monkeypatch):
    """The checkpoint, in a working folder with the shots and without the base photos."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained / "shots", "shots")
    return Checkpoint.load(shutil.copy(trained / "model.safetensors", tmp_path))


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def gallery_of(classes):
    gallery = Gallery("gallery.db", BASE)
    gallery.add([(name, photos.encode(photos.shrink(p)), None) for name, paths in classes.items() for p in paths], "")
    return gallery


def accuracy(fbn, classes, names):
    return np.mean([each.top[0].label == name for name in names for each in fbn.predict(classes[name])])


def test_after_export_the_device_embeds_its_gallery_again_and_carries_on(old, trained, caplog):
    queries, first = class_folders(trained / "queries"), make_bundle("model.safetensors").bundle
    with Recognizer(first, "gallery.db", "cpu") as fbn:
        fbn.enroll_classes(class_folders("shots"))
        before, listed = [accuracy(fbn, queries, names) for names in (BASE, NEW)], fbn.gallery.classes()
    shutil.rmtree("shots")
    files = {path: path.read_bytes() for path in Path().iterdir()}

    result = run(*TUNE, "gallery.db")
    assert re.fullmatch(rf"Tuned on 10 shots of 2 classes; .*\nAccuracy .*% after\nWrote {TUNED}\n", result.stdout)
    assert {path: path.read_bytes() for path in Path().iterdir() if path.name != TUNED} == files

    second = make_bundle(TUNED).bundle
    assert second.model_id != first.model_id and second.base_classes == first.base_classes
    with Recognizer(second, "gallery.db", "cpu") as fbn:
        after = [accuracy(fbn, queries, names) for names in (BASE, NEW)]
        assert "Embedding 10 stored shots" in caplog.text and fbn.gallery.classes() == listed
        assert min(after) > 0.7 and after[0] >= before[0] - 0.04 and after[1] >= before[1]
        fbn.enroll("another", queries[NEW[0]][:1])
    with Recognizer(first, "gallery.db", "cpu") as fbn:  # and the way back is open
        fbn.gallery.remove("another")
        assert [accuracy(fbn, queries, names) for names in (BASE, NEW)] == before


def test_importance_accumulates_over_sessions_even_of_a_single_shot(old):
    assert old.run["recipe"]["implanting"] and [shares.max() for shares in old.importance] == [1, 1]
    draw_folders(Path("one"), ["striped_blue"], 1, size=32)
    run(*TUNE, "shots")
    run("--from", TUNED, "--shots", "one", "--fusion", "guided", "--rate", 0.003, "--out", "third")
    second, third = Checkpoint.load(TUNED), Checkpoint.load("third")
    for earlier, later in ((old, second), (second, third)):
        pairs = list(zip(earlier.importance, later.importance, strict=True))
        assert all((now >= then).all() and (now > then).any() and now.max() == 1 for then, now in pairs)
    sessions = [(each["classes"], each["fusion"], each["rate"]) for each in third.run["sessions"]]
    assert sessions == [(NEW, "importance", 0.002), (["striped_blue"], "guided", 0.003)]
    assert third.base.names == old.base.names


def test_no_base_photo_is_used_unless_data_names_them_and_then_only_for_the_statistics(old, trained):
    replace(old, sample=255 - old.sample).save(Path("other-sample"))
    run(*TUNE, "shots")
    run("--from", "other-sample", "--shots", "shots", "--out", "blind")
    run(*TUNE, "shots", "--data", trained / "base", "--out", "refitted")
    carried, blind, refitted = map(Checkpoint.load, (TUNED, "blind", "refitted"))
    np.testing.assert_equal(blind.base.arrays(), carried.base.arrays())
    for other in (blind, refitted):
        np.testing.assert_array_equal(other.embedder.embed(old.sample), carried.embedder.embed(old.sample))

    expected = fit_base(carried.embedder.embed, old.embedder.preprocessing, class_folders(trained / "base"))
    np.testing.assert_allclose(refitted.base.means, expected.means, atol=1e-5)
    assert np.linalg.norm(carried.base.means - expected.means) < 0.5 * np.linalg.norm(old.base.means - expected.means)


def test_a_compact_checkpoint_is_tuned_and_stays_compact(old):
    replace(old, run=old.run | {"recipe": old.run["recipe"] | {"compact": True}}).save(Path("model.safetensors"), True)
    result = run(*TUNE, "shots")
    assert result.exit_code == 0 and "Accuracy" not in result.stdout and not result.stderr
    new = Checkpoint.load(TUNED)
    assert not len(new.sample) and [shares.shape[2:] for shares in new.importance] == [(1, 1)] * 2


def test_a_checkpoint_without_importance_finds_it_from_its_photos_or_says_that_it_cannot(old):
    replace(old, importance=()).save(Path("model.safetensors"))
    assert not run(*TUNE, "shots").stderr and Checkpoint.load(TUNED).importance[0].mean() < 0.5
    replace(old, importance=()).save(Path("model.safetensors"), compact=True)
    assert "all weights count as important" in run(*TUNE, "shots").stderr


def test_a_gallerys_edits_to_base_classes_are_followed(old):
    gallery = gallery_of(class_folders("shots"))
    gallery.remove(BASE[0])
    gallery.rename(BASE[1], BASE[2], merge=True)
    gallery.rename(BASE[3], "renamed")
    gallery.remove(NEW[0])
    gallery.close()
    found, known = open_session(old, Path("gallery.db"), Recipe())
    assert found.names == [NEW[1]] * 5
    assert {name: prototype.photos for name, prototype in known.items()} == {BASE[2]: 32, "renamed": 16}


@pytest.mark.parametrize(("most", "counts"), [(20, [2, 2, 8, 8]), (19, [2, 6, 6]), (5, [5])])
def test_a_large_session_is_sampled(old, trained, monkeypatch, most, counts):
    monkeypatch.setattr("fbn_training.classification.session.MOST_SHOTS", most)
    for name, count in zip(BASE, (8, 2, 8, 2), strict=True):
        Path("many", name).mkdir(parents=True)
        for path in class_folders(trained / "base")[name][:count]:
            shutil.copy(path, Path("many", name))
    found, _ = open_session(old, Path("many"), Recipe())
    assert sorted(np.unique(found.names, return_counts=True)[1]) == counts


def test_shots_over_the_budget_are_evenly_spaced_and_every_class_keeps_one():
    assert balanced({"a": range(9), "b": range(2)}, 6) == {"a": [0, 4, 8], "b": [0, 1]}
    assert balanced(dict.fromkeys("abc", range(4)), 2) == {"a": [0], "b": [0], "c": [0]}


def test_bad_input_gets_one_line_and_writes_nothing(old):
    Path("broken/fish").mkdir(parents=True)
    Path("broken/fish/1.jpg").write_text("not a picture")
    Path("link").symlink_to("model.safetensors")
    gallery = gallery_of({"only": class_folders("shots")[NEW[0]]})
    for name in BASE:
        gallery.remove(name)
    gallery.close()
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    for arguments, message in {
        ("shots", "--out", "link"): "would overwrite model.safetensors",
        ("gallery.db", "--out", "gallery.db"): "would overwrite gallery.db",
        ("shots", "--rate", "nan"): "rate is nan",
        ("missing.db",): "no shots at missing.db",
        ("model.safetensors",): "is no gallery",
        ("broken",): "no usable shot",
        (f"shots/{NEW[0]}",): "no sub-folder with images",
        ("gallery.db",): "nothing to tell it from",
        ("shots", "--data", "shots"): "not the checkpoint's base classes",
        ("shots", "--from", "gallery.db"): "is no checkpoint",
    }.items():
        result = run(*TUNE, *arguments)
        assert result.exit_code == 1 and re.fullmatch(f"Error: .*{message}.*", result.stderr.splitlines()[-1])
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give --data"),
        (("--from", "a"), "--from and --shots"),
        (("--data", "a", "--shots", "b"), "--shots needs --from"),
        ((*TUNE, "a", "--epochs", 3), "--epochs does not go with --from"),
    ],
)
def test_wrong_usage_is_named(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2 and message in result.stderr
