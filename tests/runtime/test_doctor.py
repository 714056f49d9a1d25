import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from fbn_runtime.cli import COMMANDS
from fbn_runtime.cli.checkup import check_install
from fbn_runtime.console import EXTRAS
from fbn_runtime.remedies import Machine
from tests.bundles import BASE

# Python takes None in this table for a package that is not installed.
OPTIONAL = [*itertools.chain(*EXTRAS.values()), "tensorrt", "tensorrt_rtx", "pycuda"]
BARE = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL}))\n"


def on_a_base_install(code):
    program = f"{BARE}from fbn_runtime.cli import main\n{code}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def jetson(root, release):
    (root / "etc").mkdir()
    (root / "etc/nv_tegra_release").write_text(f"# R{release[0]} (release), REVISION: {release[1]}.0, GCID: 1\n")
    return Machine.detect(root)


def test_doctor_checks_the_model_and_the_gallery(edge):
    assert f"{len(BASE)} base classes" in edge("doctor").stdout
    Path("gallery.db").write_text("notes" * 99)
    assert "damaged" in edge("doctor", code=1).stdout
    assert "$ fbn-export --out none.fbn" in edge("doctor", "--model", "none.fbn", code=1).stdout


def test_on_a_base_install_each_missing_part_comes_with_its_command(edge):
    done = on_a_base_install("main(['doctor'])")
    lines = done.stdout.splitlines()
    remedies = {line[8:25].strip(): after.strip() for line, after in itertools.pairwise(lines)}
    assert done.returncode == 1 and not done.stderr
    for part, extra in {"ONNX Runtime": "cpu", "TensorRT": "tensorrt", "OpenCV": "video", "Server": "serve"}.items():
        assert remedies[part] == f"$ pip install '.[{extra}]'"
    assert all("pip install" in remedies[part] for part in ("pycuda", "NVRTC", "onnx"))


def test_on_a_base_install_help_works_and_a_missing_extra_is_named(edge):
    names = [command.name for command in COMMANDS]
    done = on_a_base_install(
        f"for name in {names}: main([name, '--help'], standalone_mode=False)\n"
        "import contextlib\n"
        "for words in (['watch', '/dev/video9999'], ['serve']):\n"
        "    with contextlib.suppress(SystemExit): main(words)"
    )
    watch, serve = done.stderr.splitlines()
    assert done.stdout.count("Usage:") == len(names) and "'.[video]'" in watch and "'.[serve]'" in serve


@pytest.mark.parametrize(("release", "cuda"), [((36, 4), 12), ((38, 2), 13)], ids=["jetpack-6", "jetpack-7"])
def test_on_a_jetson_the_commands_use_jetpack_and_spare_its_packages(tmp_path, monkeypatch, release, cuda):
    machine, absent = jetson(tmp_path, release), ModuleNotFoundError("No module named 'cv2'")
    monkeypatch.setattr(sys, "prefix", "/opt/my fbn")
    assert f"cuda-bindings=={cuda}.*" in machine.nvrtc(None) and "usermod" in machine.driver()
    assert machine.tensorrt() == machine.opencv(absent) and "apt install nvidia-jetpack" in machine.tensorrt()
    (tmp_path / "usr/lib/python3.10/dist-packages/tensorrt").mkdir(parents=True)
    assert machine.tensorrt() == "python3 -m venv --system-site-packages '/opt/my fbn'"
    assert machine.opencv(ImportError("numpy.core.multiarray failed to import")) == "pip install 'numpy<2'"


def test_a_jetpack_that_is_too_old_is_named(tmp_path):
    findings = check_install(jetson(tmp_path, (36, 3)))
    assert "JetPack 6.1" in next(finding for finding in findings if finding.part == "Jetson Linux").detail
