import json

from click.testing import CliRunner

from fbn_benchmarks.cli import main
from tests.bundles import make_bundle, save_photos


def test_the_cases_run_for_each_method(tmp_path):
    for number in range(22):
        save_photos(tmp_path / "everyday" / f"thing {number}", f"thing {number}", 9)
    for split, first in (("train", 0), ("test", 10)):
        for number in range(12):
            save_photos(tmp_path / "grocery" / split / f"food {number}", f"food {number}", 5, first)
        for number in range(5):
            save_photos(tmp_path / "fish23" / split / f"fish {number}", f"fish {number}", 8, first)
    (tmp_path / "fish23" / "sessions").mkdir()
    for session, numbers in enumerate([(0, 1, 2), (3, 4)], 1):
        (tmp_path / "fish23" / "sessions" / f"{session}.txt").write_text("\n".join(f"fish {n}/0.png" for n in numbers))
    make_bundle(base=()).save(tmp_path / "model.fbn")

    options = {"data": tmp_path, "model": tmp_path / "model.fbn", "draws": 1, "out": tmp_path / "out.json"}
    arguments = ["unknown", *(f"--{name}={value}" for name, value in options.items())]
    for words in ("fish", "5 classes of"):
        result = CliRunner().invoke(main, [*arguments, f"--only={words}"], catch_exceptions=False)
        cases = json.loads((tmp_path / "out.json").read_text())["cases"]
        assert len(cases) == 7 and all(name in result.stdout for name in cases)
    for figures in cases["everyday, 5 classes of 5 shots"].values():  # stripes are easy
        assert figures["kept"] >= figures["right"] > 50 > figures["admitted"]
