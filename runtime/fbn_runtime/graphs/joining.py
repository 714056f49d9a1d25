"""A detector's two graphs as one, so that its features never leave the GPU."""

import numpy as np
from onnx import ModelProto, TensorProto, compose, helper, numpy_helper, shape_inference

from fbn_runtime.head.regions import PROPOSALS

INNER = "regions/"


def join(scenes: ModelProto, regions: ModelProto) -> ModelProto:
    """From `images` and `boxes` (PROPOSALS, 4) to `proposals`, `objectness` and `embeddings`.

    A row of `boxes` that is negative stands for the proposal of that row.
    """
    first, second = scenes.graph, compose.add_prefix(regions, INNER).graph
    features = [each.name for each in first.output if each.name not in ("proposals", "objectness")]
    bridge = [
        helper.make_node("Less", ["boxes", "joining/zero"], ["joining/absent"]),
        helper.make_node("Where", ["joining/absent", "proposals", "boxes"], [f"{INNER}boxes"]),
        *(helper.make_node("Identity", [name], [INNER + name]) for name in features),
    ]
    width = second.output[0].type.tensor_type.shape.dim[1].dim_value
    graph = helper.make_graph(
        [*first.node, *bridge, *second.node, helper.make_node("Identity", [f"{INNER}embeddings"], ["embeddings"])],
        "detector",
        [*first.input, helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [PROPOSALS, 4])],
        [
            *(each for each in first.output if each.name not in features),
            helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, [PROPOSALS, width]),
        ],
        [*first.initializer, *second.initializer, numpy_helper.from_array(np.zeros((), np.float32), "joining/zero")],
    )
    model = helper.make_model(graph, ir_version=scenes.ir_version, opset_imports=scenes.opset_import)
    return shape_inference.infer_shapes(model, data_prop=True)
