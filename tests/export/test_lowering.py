"""Every graph that an engine is built from, against the rules of JetPack 6's TensorRT."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from fbn_export.bundling import make_bundle
from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.graphs.lowering import lowerings
from tests.banks import bundle_of
from tests.tensorrt_rules import violations

RELEASED = Path(__file__).parents[1] / "runtime" / "fixtures" / "bundle-1.fbn"


@pytest.mark.parametrize("source", ["trained", "int8", "test_resnet", "test_vit", "rot8", "scales", "released"])
def test_each_lowering_keeps_the_rules(source, bundle_file, timm_bundle):
    if source in ("trained", "released"):
        bundle = Bundle.load(bundle_file if source == "trained" else RELEASED)
    elif source == "int8":
        bundle = make_bundle(str(bundle_file.with_name("model.safetensors")), "int8").bundle
    else:
        bundle = timm_bundle(source).bundle if source.startswith("test_") else bundle_of(source)
    for precision in ("fp32", "fp16") if bundle.precision == "fp32" else (bundle.precision,):
        for name, model in lowerings(bundle, precision, "auto").items():
            assert violations(model) == [], (precision, name)


def test_a_graph_that_reads_the_shape_of_its_pixels_is_mended(timm_bundle):
    """As every classifier's does, in released bundles too."""
    bundle = timm_bundle("test_resnet").bundle
    assert "Shape of UINT8" in violations(onnx.load_from_string(bundle.graph))
    lowered = OnnxRuntimeBackend(lowerings(bundle, "fp32", "folded")["folded"].SerializeToString())
    np.testing.assert_allclose(lowered.embed(bundle.probe_pixels), bundle.probe_embeddings, atol=1e-4)
