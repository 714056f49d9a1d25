import numpy as np
import onnxruntime
import pytest

from fbn_benchmarks.latency import plugin_latency
from fbn_benchmarks.latency.race import run_row
from fbn_runtime.gpu import library
from tests.banks import layer_and_input, needs, relative_error


@pytest.mark.parametrize("name", ["rot8", "scales"])
def test_every_stock_form_computes_the_same_stack(name):
    bank = layer_and_input(name, "features")[0].bank
    model = plugin_latency.stack(bank, width=16, side=9, batch=2)
    inputs = {"gains": np.random.default_rng(0).normal(size=(2, 16, 1, 1)).astype(np.float32)}
    expected, *found = (
        onnxruntime.InferenceSession(graph.SerializeToString()).run(None, inputs)[0]
        for graph in (model, *plugin_latency.stock_forms(model, bank).values())
    )
    assert len(found) > 1 and max(relative_error(each, expected) for each in found) < 1e-5


def test_a_row_agrees_or_gives_the_engine_sizes():
    if not needs(library.is_rtx):
        pytest.skip("only TensorRT-RTX builds without a GPU")
    row = next(row for row in plugin_latency.rows() if "rotation" in row.work)
    result = run_row(row, seconds=0.01)
    assert "MiB" in result.not_run if result.not_run else all(timing.agrees for timing in result.timings)


@pytest.mark.gpu
@pytest.mark.parametrize("work", ["Plugin, rotation", "Kernels, rotation"], ids=["tensorrt", "cudnn"])
def test_both_kernels_race_and_agree_with_their_peer(work):
    result = run_row(next(row for row in plugin_latency.rows() if row.work.startswith(work)), seconds=0.01)
    assert result.not_run is None and [timing.agrees for timing in result.timings] == [True] * 3
    assert {timing.name for timing in result.timings[:2]} == {"fbn, direct kernel", "fbn, Fourier kernel"}
