"""From an ONNX graph to a TensorRT plan, the same way from TensorRT 10.3 to 11 and on TensorRT-RTX."""

from typing import TYPE_CHECKING, Any

from fbn_plugins.bank import DOMAIN
from fbn_runtime.errors import FbnError
from fbn_runtime.gpu import device, library

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_BATCH = 16


def build_plan(model: "ModelProto") -> tuple[bytes, int]:
    """Build one of the graphs that `lowerings` gives. Returns the plan, and how many plugin layers it has.

    The graph's own types decide the precision. A dynamic batch runs from 1 to `MAX_BATCH`, and is tuned for 1.
    """
    with library.deferred_signals() as signals:
        return _build(model, signals)


def _build(model: "ModelProto", signals: list[int]) -> tuple[bytes, int]:
    trt = library.tensorrt()
    expected = sum(node.domain == DOMAIN for node in model.graph.node)
    if expected:
        library.prepare_to_parse_plugins()
    builder = _builder()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger())
    if not parser.parse(model.SerializeToString()):
        reason = parser.get_error(0) if parser.num_errors else "it gave no reason"
        raise FbnError(f"TensorRT cannot read the graph: {' '.join(str(reason).split())}")
    found = sum(network.get_layer(index).type == trt.LayerType.PLUGIN_V3 for index in range(network.num_layers))
    if found < expected:
        raise FbnError(f"TensorRT gave {found} of {expected} filter banks to the plugin. Use the folded lowering.")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 must mean FP32, or the probes fail
    config.progress_monitor = _monitor(signals)
    batch, *rest = network.get_input(0).shape
    if batch < 0:
        profile = builder.create_optimization_profile()
        profile.set_shape(network.get_input(0).name, (1, *rest), (1, *rest), (MAX_BATCH, *rest))
        config.add_optimization_profile(profile)
    if library.is_rtx():  # or its contexts may allocate as they run, which no CUDA graph can capture
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if library.is_rtx() and _has_gpu():
        # Its default is a list of RTX cards, which leaves out data-centre GPUs and Jetsons.
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    plan = builder.build_serialized_network(network, config)
    if signals:  # and no `FbnError`, which would be taken for a fault of the model and remembered
        raise InterruptedError("The build was stopped.")
    if plan is None:
        raise library.failure("build the engine")
    return bytes(plan), expected


def _monitor(signals: list[int]) -> Any:
    """Ends the build at its next step once there are `signals`."""

    class Monitor(library.tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent: str, steps: int) -> None: ...

        def phase_finish(self, name: str) -> None: ...

        def step_complete(self, name: str, step: int) -> bool:
            return not signals

    return Monitor()


def _builder() -> Any:
    if not library.is_rtx() and not _has_gpu():
        raise FbnError(
            f"{library.version()} builds only on the GPU that will run the engine, and there is none here. "
            "Run this on that machine."
        )
    return library.start(library.tensorrt().Builder)


def _has_gpu() -> bool:
    try:
        return bool(device.driver_version())
    except FbnError:
        return False
