"""No command replaces a file of another kind than it writes."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from fbn_benchmarks.cli import main as bench
from fbn_benchmarks.results import write_json
from fbn_export.cli import main as export
from fbn_runtime import FbnError, outputs
from fbn_runtime.cli import main as edge
from fbn_runtime.evaluation import plots
from fbn_training.cli import main as train
from tests.bundles import save_photos

TESTS = Path(__file__).parent
RELEASED = {
    "gallery.db": TESTS / "runtime/fixtures/gallery-1.db",
    "model.fbn": TESTS / "runtime/fixtures/bundle-1.fbn",
    "reef.pack": TESTS / "runtime/fixtures/pack-1.pack",
    "model.safetensors": TESTS / "training/format1.safetensors",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FBN_BACKEND", "cpu")
    for name, source in RELEASED.items():
        shutil.copy(source, name)
    for kind in ("cod", "eel"):
        save_photos(Path("data", kind), kind, 2)
    Path("labels.json").write_text('{"images": [], "annotations": []}')
    Path("notes.md").write_text("# Notes")
    Path("link").symlink_to("gallery.db")
    return tmp_path


def test_each_kind_knows_its_own_files_and_no_others(folder):
    for name in ("plot.png", "plot.svg", "plot.pdf"):
        plots.save(Figure(figsize=(1, 1)), Path(name))
    write_json(Path("one.json"), {"a": 1})
    write_json(Path("rows.json"), [{"a": 1}])
    own = {
        outputs.GALLERY: {"gallery.db", "link"},
        outputs.BUNDLE: {"model.fbn"},
        outputs.PACK: {"reef.pack"},
        outputs.CHECKPOINT: {"model.safetensors"},
        outputs.PLOT: {"plot.png", "plot.svg", "plot.pdf"},
        outputs.RESULTS: {"one.json", "rows.json"},
        outputs.ENGINE: set(),
        outputs.BOARD_REPORT: set(),
    }
    for kind, names in own.items():
        for path in folder.rglob("*"):
            if path.name in names:
                outputs.check_output(path, kind)
            else:
                with pytest.raises(FbnError, match="left as it is"):
                    outputs.check_output(path, kind)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (export, "model.fbn --out gallery.db"),
        (export, "model.fbn --to trt --engine gallery.db"),
        (train, "--data data --out gallery.db"),
        (train, "--from model.safetensors --shots data --out model.fbn"),
        (edge, "pack --out link"),
        (edge, "backup model.fbn"),
        (edge, "restore gallery.db --gallery model.fbn"),
        (edge, "evaluate data --plot data/cod/0.png"),
        (bench, "mnist data --out labels.json"),
        (bench, "field --out gallery.db"),
        (bench, "board --out notes.md"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_refused_before_any_work(folder, program, words):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = files()
    result = CliRunner().invoke(program, words.split(), catch_exceptions=False)
    assert result.exit_code == 1 and "left as it is" in result.stderr, result.output
    assert files() == before
