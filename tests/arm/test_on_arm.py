"""`fbn-edge` on JetPack 6's Python and NumPy, with aarch64 wheels under qemu. `make test-arm` runs these."""

import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from PIL import Image

from fbn_runtime import Recognizer
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.graphs.transformer import to_dynamic_int8
from fbn_runtime.preprocessing import Preprocessing
from tests.bundles import make_bundle, photo, save_photos

pytestmark = pytest.mark.skipif(Path(sys.executable).name != "board-python", reason="run `make test-arm`")

CPU = "processor\t: {}\nFeatures\t: fp asimd asimdhp asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
CPU += "CPU variant\t: 0x0\nCPU part\t: 0xd42\nCPU revision\t: 1\n\n"
ATTENTION = """
<ir_version: 10, opset_import: ["" : 18]>
attention (float[1, 17, 32] x) => (float[1, 17, 32] y)
<int64[5] parts = {1, 17, 3, 2, 16}, int64[3] whole = {1, 17, 32}, int64[1] first = {0}> {
    packed = MatMul(x, weights)
    shaped = Reshape(packed, parts)
    stacked = Transpose<perm = [2, 0, 3, 1, 4]>(shaped)
    q1, k1, v1 = Split<num_outputs = 3>(stacked)
    q = Squeeze(q1, first)
    k = Squeeze(k1, first)
    v = Squeeze(v1, first)
    keys = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, keys)
    shares = Softmax(scores)
    mixed = MatMul(shares, v)
    tokens = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(tokens, whole)
}
"""


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(base=("bass", "cod", "eel"))


@pytest.fixture(autouse=True)
def folder(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle.save("model.fbn")
    save_photos(Path("shots"), "pike", 5)


def python(*arguments, code=0):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def edge(*arguments, code=0):
    return python("-m", "fbn_runtime.cli", *arguments, code=code)


def orin(root, monkeypatch, online):
    """From now on, new processes see a Jetson with `online` of its eight cores on. qemu looks in `root` first."""
    cpus = {"kernel_max": 255, "possible": "0-7", "present": "0-7", "online": f"0-{online - 1}"}
    cpus["offline"] = f"{online}-7" if online < 8 else ""
    cpus |= {f"cpu{core}/cpufreq/cpuinfo_max_freq": 1984000 for core in range(8)}
    files = {f"sys/devices/system/cpu/{name}": text for name, text in cpus.items()}
    files["proc/cpuinfo"] = "".join(map(CPU.format, range(online)))
    files["etc/nv_tegra_release"] = "# R36 (release), REVISION: 4.0"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    for name in ("lib", "lib64"):
        (root / name).symlink_to(Path(os.environ["QEMU_LD_PREFIX"], name))
    monkeypatch.setenv("QEMU_LD_PREFIX", str(root))


def test_this_is_the_boards_python():
    assert (platform.machine(), sys.version_info[:2], np.__version__[:4]) == ("aarch64", (3, 10), "1.26")


def test_a_class_is_enrolled_and_then_recognised():
    Path("photos").mkdir()
    for kind in ("cod", "pike"):
        Image.fromarray(photo(kind, 99)).resize((1920, 1080), Image.Resampling.NEAREST).save(f"photos/{kind}.jpg")
    edge("enroll", "--class", "pike", "--images", "shots")
    answers = [json.loads(line) for line in edge("predict", "photos", "--json").stdout.splitlines()]
    assert [answer["top"][0]["label"] for answer in answers] == ["cod", "pike"]
    assert "ok      Backend cpu" in edge("doctor").stdout


def test_a_clip_is_watched():
    """Python 3.10 gets an older PyAV than the other tests do."""
    with av.open("clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=64, height=48)
        for kind in 20 * ["cod"] + 20 * ["eel"]:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(photo(kind, 99, (64, 48)))))
        clip.mux(stream.encode())
    events = map(json.loads, edge("watch", "clip.mp4", "--keep", "1").stdout.splitlines())
    assert [event["label"] for event in events] == ["cod", "eel"]


def test_a_frame_is_resized_as_pillow_would():
    """Resizing runs other instructions on Arm than on x86."""
    frame = Image.fromarray(photo("pike", 0, (240, 135))).resize((1920, 1080))
    expected = np.asarray(frame.resize((224, 224), Image.Resampling.BICUBIC), float)
    assert np.abs(Preprocessing(224).pixels(np.asarray(frame)) - expected).mean() < 1


def test_a_transformer_in_int8_is_close_to_fp32():
    """The integer kernels are others than x86's, too."""
    random, model = np.random.default_rng(0), onnx.parser.parse_model(ATTENTION)
    weights, tokens = random.normal(0, 0.1, (32, 96)).astype("f"), random.normal(0, 1, (1, 17, 32)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    exact = OnnxRuntimeBackend(model.SerializeToString()).run({"x": tokens})["y"]
    rounded = OnnxRuntimeBackend(to_dynamic_int8(model).SerializeToString(), dynamic=True).run({"x": tokens})["y"]
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05


def test_files_that_x86_wrote_open():
    fixtures = Path(__file__).parents[1] / "runtime/fixtures"
    Path("gallery.db").write_bytes((fixtures / "gallery-1.db").read_bytes())
    with Recognizer(fixtures / "bundle-1.fbn", backend="cpu") as fbn:
        assert fbn.bundle.check(fbn.backend.embed, "fp32") < 1e-4
        assert fbn.predict(photo("pike", 0))[0].top


def test_with_cores_off_commands_give_the_remedy_where_the_import_aborts(tmp_path, monkeypatch):
    orin(tmp_path / "root", monkeypatch, online=4)
    python("-c", "import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); import onnxruntime", code=-signal.SIGABRT)
    findings = edge("doctor", code=1).stdout
    assert "cores 4-7 are off" in findings and "$ sudo nvpmodel -m 0" in findings and "Gallery" in findings
    (error,) = edge("predict", "shots", code=1).stderr.splitlines()
    assert "sudo nvpmodel -m 0" in error


def test_with_all_cores_on_no_trial_is_made(tmp_path, monkeypatch):
    orin(tmp_path / "root", monkeypatch, online=8)
    load = "from fbn_runtime.backends.onnxruntime import load_onnxruntime as load; print(load().__name__)"
    assert python("-c", f"import subprocess; subprocess.run = None; {load}").stdout == "onnxruntime\n"
