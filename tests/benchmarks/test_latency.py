import itertools
import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from fbn_benchmarks.cli import main
from fbn_benchmarks.latency import enrolment_latency, gpu_latency, photos, race, report, workbench
from fbn_benchmarks.latency.processes import peak_memory, python
from fbn_benchmarks.latency.race import Contender, NotRun, Race, Row, difference, run_row
from fbn_export.bundling import make_bundle
from fbn_runtime.gpu import library
from fbn_training.recipe import Recipe
from fbn_training.training import train
from tests.banks import needs


class Clock:
    """Stands in for the `time` module, and moves only when told to."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(race, "time", clock := Clock())
    return clock


def test_contenders_take_turns_and_only_their_work_is_timed(clock):
    order = []

    def contender(name, seconds, **options):
        return Contender(name, lambda _: order.append(name) or clock.sleep(seconds), **options)

    stages = {"decode": lambda _: clock.sleep(0.003), "network": lambda _: clock.sleep(0.007)}
    ours = contender("ours", 0.01, stages=stages, reset=lambda: clock.sleep(0.02))
    peers = [contender("slow", 0.03, target=2), contender("quick", 0.015, target=2)]
    result = run_row(Row("Work", lambda: Race(ours, peers, images=4)), 3)

    assert [timing.median_ms for timing in result.timings] == pytest.approx([10, 30, 15])
    assert result.timings[0].stages_ms == pytest.approx({"decode": 3, "network": 7})
    assert result.timings[0].images_per_second == pytest.approx(400)
    assert len(list(itertools.groupby(order))) > 30
    _, _, _, slow, quick = report.table([result]).splitlines()
    assert "3.00×" in slow and "2×, met" in slow and "1.50×" in quick and "2×, missed" in quick


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([["cod"], [3.0, 4.0]], [["cod"], [3.0, 4.5]], 0.1),
        ([["cod"], [3.0, 4.0]], [["eel"], [3.0, 4.0]], 1),
        ([[1.0]], [[np.nan]], 1),
        ([[1.0]], [[1.0, 1.0]], 1),
        ([None, [1.0]], [None, None], None),
    ],
    ids=["numbers", "labels", "nan", "shapes", "nothing"],
)
def test_difference(ours, theirs, expected):
    assert difference(ours, theirs) == pytest.approx(expected)


def test_peer_with_another_answer_on_any_input_is_flagged(clock):
    ours, peer = (Contender("", lambda x, most=most: clock.sleep(0.1) or min(x, most)) for most in (3, 2))
    result = run_row(Row("Work", lambda: Race(ours, [peer], [1, 2, 3])), 0.1)
    assert not result.timings[1].agrees and "DIFFER" in report.table([result])


def test_row_that_cannot_run_is_listed_with_its_reason():
    def prepare():
        raise NotRun("There is no GPU.")

    assert report.table([run_row(Row("Work", prepare), 1)]) == "- Work: not run. There is no GPU."


def test_peak_memory_is_the_command_s_own():
    small, large = (peak_memory(python("-S", "-c", f"b'x' * {size}")) for size in (1, 100_000_000))
    assert small < 40e6 and 80e6 < large - small < 120e6


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latency")
    base = workbench.Workbench(folder, "", None, None).base
    train(base, Recipe(size=16, width=8, transforms="rot4", epochs=6), folder / "model.safetensors")
    make_bundle(str(folder / "model.safetensors")).bundle.save(folder / "model.fbn")
    return folder / "model.fbn"


def bench(model, folder, *groups):
    """On small plain pictures, which even this network tells apart."""
    for index, colour in enumerate([(250, 0, 250), (10, 10, 10)]):
        pixels = np.full((60, 80, 3), colour, np.uint8)
        pixels[:, ::16] = pixels[:20] = (255, 255 * index, 0)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    arguments = ["--model", model, "--photos", folder, "--seconds", 0.001, "--out", folder / "out" / "times.json"]
    result = CliRunner().invoke(main, ["latency", *map(str, arguments), *(f"--only={group}" for group in groups)])
    assert result.exit_code == 0, result.output
    return result.stdout, json.loads((folder / "out" / "times.json").read_text(encoding="utf-8"))["results"]


def test_cpu_rows_run_and_agree_with_their_peers(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(workbench, "FOLDER_IMAGES", 3)
    monkeypatch.delitem(photos.SIZES, "12-megapixel")
    monkeypatch.delitem(photos.SIZES, "VGA")
    table, results = bench(small_model, tmp_path, "cpu", "cold", "http")
    ran = {result["work"]: result["timings"] for result in results if not result["not_run"]}
    judged = [timing for timings in ran.values() for timing in timings if timing["target"]]
    assert len(ran) == 6 and len(judged) == 7
    assert all(timing["agrees"] for timings in ran.values() for timing in timings if "OpenVINO" not in timing["name"])
    ours, peer, openvino = ran["CPU, 1080p JPEG to label"]
    assert peer["difference"] < 1e-4 and openvino["difference"] < 0.1  # it may choose BF16
    assert list(ours["stages_ms"]) == ["decode", "resize", "network", "head"]
    assert min(timing["memory_bytes"] for timing in ran["Command line, one 1080p JPEG"]) > 20e6
    assert "… antialiased" in table and ran["HTTP, 1080p JPEG to label"][1]["difference"] == 0
    assert Image.open(tmp_path / "out" / "times.png").width > 500


def test_every_timed_enrolment_takes_five_new_shots(small_model, tmp_path):
    bench = workbench.Workbench(tmp_path, str(small_model), None, None)
    enrolment = enrolment_latency.rows(bench)[0].prepare()
    for _ in range(2):
        assert enrolment.ours.run(None) == enrolment.peers[0].run(None)
        enrolment.ours.reset()


def test_tensorrt_builds_the_peer_s_engine(small_model, tmp_path):
    needs(library.tensorrt)
    assert len(gpu_latency.peer_plan(workbench.Workbench(tmp_path, str(small_model), None, None))) > 1000


@pytest.mark.gpu
def test_gpu_rows_run_and_agree_with_their_peers(small_model, tmp_path):
    _, results = bench(small_model, tmp_path, "gpu")
    assert [bool(result["timings"]) for result in results] == [True, False, True]  # PyTorch's peer needs timm
