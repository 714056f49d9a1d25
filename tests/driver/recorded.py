"""The runner's real pycuda and cuda-bindings calls, on the recording driver. test_driver.py runs these."""

import ctypes
import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fbn_plugins import driver
from fbn_plugins.launch import CudaError
from fbn_runtime import Recognizer
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.backends.tensorrt import open_tensorrt
from fbn_runtime.bundle import TOLERANCE, largest_distance
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import engines, library
from fbn_runtime.gpu.device import open_gpu, pycuda
from fbn_runtime.gpu.runner import Runner
from tests import shim
from tests.bundles import SIZE, make_bundle, photo, photos
from tests.driver import standin

BUNDLE = make_bundle(base=("bass", "cod", "eel"))
PIXELS = np.stack([photo(f"kind {number}", 0, (SIZE, SIZE)) for number in range(40)])
EXPECTED = OnnxRuntimeBackend(BUNDLE.graph).embed(PIXELS)
FAULTS = ("without a context", "inside a capture", "out of bounds", "unsupported")


def as_text(record):
    """pytest keeps log records, and an error among their arguments would keep its runner alive."""
    record.msg, record.args = record.getMessage(), ()
    return True


@pytest.fixture(autouse=True)
def count(monkeypatch, tmp_path):
    """The driver's counts since the test began. At its end all must be released, with no faults but `allowed`."""
    monkeypatch.setenv("FBN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "tensorrt", lambda: standin.tensorrt)
    monkeypatch.setattr(library, "register_plugin", lambda: None)
    monkeypatch.setattr(engines, "build_plan", lambda model: (model.SerializeToString(), 0))
    monkeypatch.setattr(logging.getLogger("fbn"), "filters", [as_text])
    before = {name: standin.libcuda.count(name.encode()) for name in (*FAULTS, "held", "pushed", "replays", "kernels")}

    def count(name):
        return standin.libcuda.count(name.encode()) - before[name]

    count.allowed = {}
    yield count
    gc.collect()
    assert {name: count(name) for name in (*FAULTS, "held", "pushed") if count(name)} == count.allowed


def test_the_driver_catches_what_it_should(count):
    cuda, memory = pycuda(), ctypes.c_void_p()
    assert standin.libcuda.cuMemAlloc_v2(ctypes.byref(memory), 4) != 0
    with open_gpu().current():
        stream, memory, pinned = cuda.Stream(), cuda.mem_alloc(4), cuda.pagelocked_zeros(8, np.uint8)
        cuda.memcpy_dtoh_async(pinned[:4], memory, stream)
        cuda.memcpy_htod_async(memory, pinned, stream)
        assert not pinned.any()
        stream.synchronize()
        assert pinned[:4].all()
        with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
            driver.Graph(lambda: cuda.mem_alloc(4), stream.handle)
    count.allowed = {"without a context": 1, "inside a capture": 1, "out of bounds": 1}


def test_batches_of_any_size_are_replayed_from_graphs(count):
    runner, sizes = Runner(BUNDLE.graph), (1, 2, 3, 4, 5, 8, 9, 16, 17, 39)
    answers = [runner.run(PIXELS[-size:]) for size in sizes]  # all kept, as none may share the runner's buffers
    for size, answer in zip(sizes, answers, strict=True):
        np.testing.assert_allclose(answer, EXPECTED[-size:], atol=1e-6)
    held, replays = count("held"), count("replays")
    runner.run(PIXELS[:21])  # 16, 4 and 1
    assert (count("held"), count("replays")) == (held, replays + 3)


def test_threads_share_runners_and_get_their_own_answers():
    runners = [Runner(BUNDLE.graph), Runner(BUNDLE.graph)]
    rows = [slice(start % 20, start % 20 + 1 + start % 17) for start in range(200)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda index: runners[index % 2].run(PIXELS[rows[index]]), range(len(rows))))
    for part, answer in zip(rows, answers, strict=True):
        np.testing.assert_allclose(answer, EXPECTED[part], atol=1e-6)


def test_a_failed_capture_leaves_a_runner_that_works(count, monkeypatch, caplog):
    def waiting(context, stream):
        """As an engine with data-dependent shapes does."""
        return standin.libcuda.cuStreamSynchronize(ctypes.c_void_p(stream)) == 0 and execute(context, stream)

    execute = standin.Context.execute_async_v3
    monkeypatch.setattr(standin.Context, "execute_async_v3", waiting)
    np.testing.assert_allclose(Runner(BUNDLE.graph).run(PIXELS[:8]), EXPECTED[:8], atol=1e-6)
    assert "without a CUDA graph" in caplog.text and count("replays") == 0
    count.allowed = {"inside a capture": 1}


def test_a_runner_is_released_by_whichever_thread_drops_it(count):
    runners = [Runner(BUNDLE.graph)]
    runners[0].run(PIXELS[:21])
    assert count("held") > 0
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runners.clear).result()
    assert count("held") == 0


def test_what_tensorrt_refuses_is_an_error(monkeypatch):
    with pytest.raises(FbnError, match="load the engine"):
        Runner(b"")
    runner = Runner(BUNDLE.graph)
    with pytest.raises(FbnError, match="shape"):
        runner.run(PIXELS[:1, :8])
    monkeypatch.setattr(standin.Context, "execute_async_v3", lambda *_: False)
    with pytest.raises(FbnError, match="run the engine"):
        runner.run(PIXELS[:1])


def test_the_default_backend_enrols_and_predicts(tmp_path):
    with Recognizer(BUNDLE, tmp_path / "gallery.db") as fbn:
        assert (fbn.backend.name, fbn.backend.engine.precision) == ("tensorrt", "fp16")
        fbn.enroll("pike", photos("pike", 5))
        answers = fbn.predict([photo(kind, 99, (SIZE, SIZE)) for kind in ("pike", "cod")])
    assert [answer.top[0].label for answer in answers] == ["pike", "cod"]


@pytest.mark.parametrize("batch", [1, 4, 16])
def test_an_engine_that_is_wrong_in_one_row_of_one_batch_size_is_refused(batch, monkeypatch):
    def spoiling(context):
        compute(context)
        if context.batch == batch:
            context.arrays["embeddings"][-1] *= -1

    compute = standin.Context.compute
    monkeypatch.setattr(standin.Context, "compute", spoiling)
    with pytest.raises(FbnError, match="probes came out wrong"):
        open_tensorrt(BUNDLE)


@pytest.mark.parametrize("compiles", [True, False], ids=["on-the-gpu", "nvrtc-fails"])
def test_frames_are_resized_in_stream_order_or_else_on_the_cpu(compiles, count, monkeypatch, caplog):
    def cubin(kernel, architecture):
        """NVRTC crashes on this driver. The kernel's source runs on the CPU instead, just after its launch."""
        if not compiles:
            raise CudaError("NVRTC was not found.")
        return b"cubin"

    def emulating(launch, stream):
        submit(launch, stream)
        standin.enqueue(stream, lambda: shim.submit(launch))

    submit = driver.submit
    monkeypatch.setattr(driver, "cubin", cubin)
    monkeypatch.setattr(driver, "submit", emulating)
    driver._function.cache_clear()
    backend = open_tensorrt(BUNDLE)
    for kind in ("pike", "cod", "eel", "bass"):
        frame = photo(kind, 0, (450, 32))  # a smaller one is always resized on the CPU
        expected = backend.embed(BUNDLE.preprocessing.pixels(frame)[None])
        assert largest_distance(backend.embed_frame(frame), expected) < TOLERANCE["fp16"]
    assert (count("kernels") > 0, "resized on the CPU" in caplog.text) == (compiles, not compiles)
