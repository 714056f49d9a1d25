"""One small detector, trained on drawn blobs, through every command."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import timm
import torch
from click.testing import CliRunner
from filelock import FileLock
from PIL import Image
from playwright.sync_api import expect

from fbn_benchmarks.cli import main as bench
from fbn_export.cli import main as export
from fbn_runtime import Boxed, Recognizer
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli import main as edge
from fbn_runtime.data.boxes import box_iou
from fbn_runtime.data.datasets import read_scenes
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import device, engines, library
from fbn_runtime.graphs.half import to_half
from fbn_runtime.graphs.joining import join
from fbn_runtime.graphs.lowering import lowerings
from fbn_runtime.head.regions import PROPOSALS
from fbn_training import training
from fbn_training.checkpoint import Checkpoint
from fbn_training.cli import main as train
from fbn_training.data.scenes import LabelledScenes
from fbn_training.detection.trainer import DetectorTrainer
from fbn_training.recipe import DetectorRecipe
from tests.banks import needs
from tests.detection.scenes import BASE, NEW, save_coco, save_yolo, scene, scenes
from tests.runtime.browsing import chromium, visit
from tests.runtime.servers import serving
from tests.tensorrt_rules import violations

RECIPE = "size = 128\nwidth = 24\nhidden = 48\nepochs = 9\nbatch_size = 6\nlearning_rate = 0.02\ncolour = 0.1"


def run(command, *arguments, code=0):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module", autouse=True)
def no_download():
    """timm's own ResNet, with seeded weights in place of ImageNet's."""
    create = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, request):
    """A folder with the data, the checkpoint and the bundle. Test processes share it."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if hasattr(request.config, "workerinput") else root) / "detector"
    with FileLock(f"{folder}.lock"):
        if not (folder / "model.fbn").exists():
            names = [*BASE, NEW]
            save_coco(folder / "base", "train", [*scenes(BASE, 39), scene([], 0)], names)
            save_coco(folder / "base", "val", scenes(BASE, 6, 100), names)
            (folder / "recipe.toml").write_text(RECIPE)
            checkpoint = folder / "model.safetensors"
            result = run(train, "--data", folder / "base", "--recipe", folder / "recipe.toml", "--out", checkpoint)
            (folder / "printed").write_text(result.stdout)
            run(export, checkpoint, "--out", folder / "model.fbn")
    return folder


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FBN_MODEL", str(trained / "model.fbn"))
    monkeypatch.setenv("FBN_BACKEND", "cpu")
    save_yolo(tmp_path / "shots", scenes([NEW], 3, 200), [NEW])
    image, boxes = scene([NEW, "red"], 300)
    image.resize((480, 360)).save("query.png")
    return {name: 3 * np.array(box) for name, box in boxes}


def assert_finds(objects, truth):
    for name, box in truth.items():
        surest = next(found for found in objects if found["label"] == name)
        assert box_iou(np.array([surest["box"]]), box[None]) > 0.5


def predict(*arguments):
    return json.loads(run(edge, "predict", "query.png", "--json", *arguments).stdout)


def test_training_scores_the_validation_split_and_evaluate_agrees(trained, here):
    words = (trained / "printed").read_text().split()
    assert words[:5] == ["AP50", "on", "6", "val", "photos:"] and float(words[5][:-1]) > 80
    report = json.loads(run(edge, "evaluate", trained / "base", "--json").stdout)
    assert 100 * report["ap50"] == pytest.approx(float(words[5][:-1]), abs=1)
    assert [row["name"] for row in report["classes"]] == sorted(BASE)


def test_a_class_enrolled_from_boxes_is_found_and_undone(here):
    before = predict()
    assert NEW not in [found["label"] for found in before["objects"]]
    assert "yellow: 6 shots taken" in run(edge, "enroll", "--images", "shots").stdout
    after = predict()
    assert_finds(after["objects"], here)
    assert after["objects"][0].items() <= after.items()
    run(edge, "undo")
    assert predict() == before


def test_a_class_is_enrolled_from_the_main_object_of_each_photo(here):
    Path("photos").mkdir()
    for seed in range(3):
        scene([NEW], seed)[0].save(f"photos/{seed}.png")
    run(edge, "enroll", "--class", NEW, "--images", "photos")
    assert_finds(predict()["objects"], here)
    assert "1 shot taken" in run(edge, "enroll", "--class", "x", "--images", "query.png", "--box", "9,9,90,90").stdout


def test_boxes_are_in_the_whole_photo_whatever_is_cropped(here):
    Image.fromarray(np.pad(np.asarray(Image.open("query.png")), ((50, 0), (200, 0), (0, 0)))).save("query.png")
    assert_finds(predict("--crop", "200,50,680,410")["objects"], {"red": here["red"] + (200, 50, 200, 50)})


def test_given_boxes_are_named_in_their_order_and_none_is_dropped(trained, here):
    """The red box is given twice, and the corner holds only background."""
    assert predict(f"--box={','.join(map(str, here[NEW]))}")["label"] is None
    run(edge, "enroll", "--images", "shots")
    boxes = [here[NEW], here["red"], here["red"], np.array([0, 0, 9, 9])]
    objects = predict(*(f"--box={','.join(map(str, box))}" for box in boxes))["objects"]
    assert [found["label"] for found in objects] == [NEW, "red", "red", None]
    np.testing.assert_allclose([found["box"] for found in objects], boxes, atol=0.1)
    with Recognizer(trained / "model.fbn", "gallery.db", "cpu") as fbn:
        assert [each.as_json()["objects"][0] for each in fbn.predict([Boxed("query.png", b) for b in boxes])] == objects


def test_text_csv_and_drawings(here):
    Image.new("RGB", (64, 48)).save("blank.png")
    objects = predict()["objects"]
    lines = run(edge, "predict", "query.png", "blank.png", "--draw", "drawn").stdout.splitlines()
    assert len(lines) == len(objects) + 1 and lines[-1] == "blank.png\t(nothing)"
    left, top, _, bottom = objects[0]["box"]
    pixels = [Image.open(path).getpixel((left, (top + bottom) / 2 + 9)) for path in ("query.png", "drawn/query.jpg")]
    assert np.abs(np.subtract(*pixels)).max() > 40
    rows = list(
        csv.DictReader(run(edge, "predict", "query.png", "blank.png", "--csv", "--draw", "drawn").stdout.splitlines())
    )
    assert [float(row["left"]) for row in rows[:-1]] == [found["box"][0] for found in objects] and not rows[-1]["left"]
    assert Path("drawn/query-2.jpg").exists()
    assert "among the photos" in run(edge, "predict", ".", "--draw", "drawn", code=2).stderr


def test_watch_tells_when_a_class_comes_and_goes(here):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (640, 480))
    shown = [scene(names, 7) for names in (["red"], ["red", "green"], [])]
    for image, _ in shown:
        for _ in range(3):
            writer.write(np.asarray(image.resize((640, 480)))[..., ::-1])
    writer.release()
    events = [json.loads(line) for line in run(edge, "watch", "clip.avi", "--steady", 2).stdout.splitlines()]
    assert [{found["label"] for found in event["objects"]} for event in events] == [{"red"}, {"red", "green"}, set()]
    assert_finds(events[1]["objects"], {name: 4 * np.array(box) for name, box in shown[1][1]})
    assert "no unknown sightings" in run(edge, "watch", "clip.avi", "--unknowns", "kept", code=1).stderr


def test_the_page_draws_the_boxes(trained, here):
    with Recognizer(trained / "model.fbn", "gallery.db", "cpu") as fbn, serving(fbn) as listener, chromium() as browser:
        objects = fbn.predict("query.png")[0].objects
        with visit(browser, listener.links()[0]) as page:
            page.locator("#try input[type=file]").first.set_input_files("query.png")
            expect(page.locator("#try .boxes text")).to_have_text([found.label for found in reversed(objects)])
            assert float(page.locator("#try .boxes rect").last.get_attribute("x")) == objects[0].box.left


def test_the_device_needs_no_torch(here):
    code = "import sys, fbn_runtime as f; f.Recognizer(sys.argv[1]).predict('query.png'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, os.environ["FBN_MODEL"]], text=True).split()
    assert not {"torch", "onnx", "faster_coco_eval"}.intersection(modules)


@pytest.mark.parametrize("shots", ["shots", "gallery.db"])
def test_tuning_moves_only_the_embedding_and_keeps_the_base_classes(trained, here, shots):
    run(edge, "enroll", "--images", "shots")
    result = run(train, "--from", trained / "model.safetensors", "--shots", shots, "--out", "tuned.safetensors")
    assert "Tuned on 6 shots of 1 class" in result.stdout
    old, new = (Checkpoint.load(path) for path in (trained / "model.safetensors", Path("tuned.safetensors")))
    before, after = old.detector.state_dict(), new.detector.state_dict()
    assert {name for name in before if not before[name].equal(after[name])} == {
        "embedder.fc6.weight",
        "embedder.fc7.weight",
    }
    assert all((now >= then).all() for now, then in zip(new.importance, old.importance, strict=True))
    assert new.base.names == (*BASE, NEW)
    if shots == "shots":
        run(export, "tuned.safetensors", "--out", "tuned.fbn")
        for gallery in ("gallery.db", "empty.db"):
            assert_finds(predict("--model", "tuned.fbn", "--gallery", gallery)["objects"], here)


def test_a_detector_is_refused_where_a_classifier_is_needed(trained):
    with pytest.raises(FbnError, match="holds a detector"):
        assert Checkpoint.load(trained / "model.safetensors").embedder
    with pytest.raises(FbnError, match="a DetectorRecipe needs scenes"):
        training.train({"red": []}, DetectorRecipe(), trained / "unwritten")


def test_the_benchmark_compares_four_methods(trained, here):
    names = [*BASE, NEW]
    save_coco(Path("set"), "train", [*scenes(BASE, 39), scene([], 0), *scenes([NEW, "red"], 3)], names)
    save_coco(Path("set"), "val", scenes(names, 4, 100), names)
    options = ["--recipe", trained / "recipe.toml", "--checkpoint", trained / "model.safetensors", "--out", "rows.json"]
    run(bench, "detection", "--data", "set", "--shots", 2, "--draws", 1, *options)
    rows = json.loads(Path("rows.json").read_text())
    assert [row["method"] for row in rows] == ["frozen prototypes", "TFA", "naive fine-tuning", "full method"]
    assert all(row["shots"] == 2 and row["base_ap50"] > 50 and row["new_ap50"] > 50 for row in rows)


def test_a_resumed_run_takes_the_steps_of_an_unbroken_one(tmp_path):
    photos = LabelledScenes.read(read_scenes(save_yolo(tmp_path, scenes(BASE, 2), BASE)))
    recipe = DetectorRecipe(size=96, width=8, hidden=8, epochs=2, batch_size=4)
    unbroken, resumed = (DetectorTrainer(recipe, photos.scenes, photos.names) for _ in range(2))
    unbroken.run_epoch()
    resumed.restore({name: tensor.contiguous().clone() for name, tensor in unbroken.state().items()})
    assert unbroken.run_epoch() == resumed.run_epoch()
    torch.testing.assert_close(unbroken.state(), resumed.state(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("command", "arguments", "message", "code"),
    [
        (train, "--data shots --transforms rot4", "--transforms does not go with that", 2),
        (train, "--data shots --size 100", "a multiple of 32", 1),
        (train, "--data shots --arch resnet8", "resnet18, resnet50", 1),
        (export, "{}/model.safetensors --precision int8", "bundle is FP32", 1),
        (export, "{}/model.fbn --base shots", "Leave out --base", 1),
        (edge, "enroll --class pike --images {}/base", "no box of 'pike'", 1),
        (edge, "enroll --images shots --box 1,1,5,5", "--box goes with --class", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_suit_a_detector_is_refused(trained, here, command, arguments, message, code):
    assert message in run(command, *(word.format(trained) for word in arguments.split()), code=code).stderr


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
def test_the_joined_graph_computes_what_the_two_do(trained, tmp_path, half):
    with Recognizer(trained / "model.fbn", tmp_path / "g.db", "cpu") as fbn:
        bundle, given = fbn.bundle, np.full((PROPOSALS, 4), -1, np.float32)
        given[0] = 0.1, 0.2, 0.5, 0.9
        proposed, asked = (fbn.backend.look(bundle.probe_pixels[0], boxes) for boxes in (None, given[:1]))
    model = join(*map(onnx.load_from_string, (bundle.graph, bundle.region_graph)))
    joined = OnnxRuntimeBackend((to_half(model) if half else model).SerializeToString())
    outputs = joined.run({"images": bundle.probe_pixels[:1], "boxes": given})
    assert np.linalg.norm(outputs["embeddings"][0] - asked.vectors[0]) < (0.03 if half else 1e-3)
    assert box_iou(proposed.boxes[:5], outputs["proposals"]).max(1).min() > 0.9
    if not half:
        np.testing.assert_allclose(outputs["embeddings"][1:5], proposed.vectors[1:5], atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_joined_graph_keeps_the_rules_of_tensorrt_10_3(trained, precision):
    assert violations(lowerings(Bundle.load(trained / "model.fbn"), precision, "auto")["folded"]) == []


def test_tensorrt_builds_the_joined_graph(trained):
    if not needs(library.is_rtx):
        needs(device.driver_version)
    engine = engines.build_engine(Bundle.load(trained / "model.fbn"), "fp16")
    assert (engine.precision, engine.plugin_layers) == ("fp16", 0) and len(engine.plan) > 20e6


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_a_gpu_finds_what_the_cpu_does(trained, here, backend):
    with Recognizer(trained / "model.fbn", "gallery.db", backend) as fbn:
        fbn.enroll(NEW, [Boxed(image, boxes[0][1]) for image, boxes in scenes([NEW], 4)])
        assert_finds(fbn.predict("query.png")[0].as_json()["objects"], here)
