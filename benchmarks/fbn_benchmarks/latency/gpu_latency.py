"""From a frame or a folder to labels on a GPU, against a hand-written TensorRT loop and eager PyTorch."""

import copy
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from fbn_benchmarks.latency.contenders import frames, opencv_peer, ours
from fbn_benchmarks.latency.peers.opencv import Network
from fbn_benchmarks.latency.peers.tensorrt_loop import TensorRTLoop
from fbn_benchmarks.latency.race import NotRun, Race, Row
from fbn_benchmarks.latency.workbench import FOLDER_IMAGES, Workbench
from fbn_runtime.bundle import TOLERANCE
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import library
from fbn_runtime.gpu.builder import build_plan
from fbn_runtime.gpu.device import open_gpu
from fbn_runtime.graphs.half import to_half


def rows(bench: Workbench) -> list[Row]:
    loop = "OpenCV + TensorRT FP16", cache(partial(_tensorrt_loop, bench))
    eager = "OpenCV + PyTorch FP16", partial(_eager_torch, bench)
    return [
        Row("GPU, 1080p frame to label, against TensorRT", partial(_race, bench, "frame", *loop, 2)),
        Row("GPU, 1080p frame to label, against PyTorch", partial(_race, bench, "frame", *eager, 5)),
        Row(f"GPU, {FOLDER_IMAGES} JPEGs of 1080p", partial(_race, bench, "folder", *loop, 3)),
    ]


def _race(bench: Workbench, work: str, name: str, network: Callable[[], Network], target: float) -> Race:
    try:
        open_gpu()
        library.tensorrt()
    except FbnError as error:
        raise NotRun(str(error)) from error
    peer, recognizer = opencv_peer(bench, name, loaded := network(), work, target), bench.recognizer("tensorrt")
    fbn = ours(bench, f"fbn on TensorRT {recognizer.backend.precision.upper()}", recognizer, work)
    if work == "folder":
        return Race(fbn, [peer], [bench.many_jpegs], TOLERANCE["fp16"], FOLDER_IMAGES)
    antialiased = opencv_peer(bench, "… antialiased", loaded, work, None, antialias=True)
    return Race(fbn, [peer, antialiased], frames(bench), TOLERANCE["fp16"])


def peer_plan(bench: Workbench) -> bytes:
    """In FP16, and for exactly one image, which is the most that TensorRT can make of it."""
    model = copy.deepcopy(bench.plain.model)
    del model.graph.value_info[:]
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    return build_plan(to_half(model))[0]


def _tensorrt_loop(bench: Workbench) -> Network:
    gpu = open_gpu()
    with gpu.current():
        loop = TensorRTLoop(library.tensorrt(), library.logger(), peer_plan(bench))

    def network(batch: np.ndarray) -> np.ndarray:
        with gpu.current():
            return loop(batch)

    return network


def _eager_torch(bench: Workbench) -> Network:
    import torch

    from fbn_training.models.pretrained import load_pretrained

    if not (name := bench.timm_name):
        raise NotRun("Its peer needs a timm network.")
    if not torch.cuda.is_available():
        raise NotRun("This PyTorch has no CUDA.")
    model = load_pretrained(name, bench.bundle.preprocessing.size).backbone.cuda().half()

    @torch.inference_mode()
    def network(batch: np.ndarray) -> np.ndarray:
        features = model(torch.from_numpy(batch).cuda().half())
        return torch.nn.functional.normalize(features.float()).cpu().numpy()

    return network
