"""Small real bundles, built without torch, and photos that they can tell apart."""

import io

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from fbn_runtime.backends.onnxruntime import OnnxRuntimeBackend
from fbn_runtime.bundle import Bundle
from fbn_runtime.head.fitting import fit_base
from fbn_runtime.preprocessing import Preprocessing

SIZE = 16
BASE = ("bass", "bream", "cod", "eel", "ling", "sole")


def photo(kind, number, size=(40, 32)):
    """Stripes in the kind's two colours, with a tint and noise of the photo's own."""
    colours = np.random.default_rng(list(kind.encode())).uniform(20, 235, (2, 3))
    random = np.random.default_rng([number, *kind.encode()])
    stripes = colours[(np.arange(size[1]) * 4 // size[1]) % 2][:, None] + random.normal(0, 4, 3)
    return (stripes + random.normal(0, 12, (size[1], size[0], 3))).clip(0, 255).astype(np.uint8)


def photos(kind, count, first=0):
    return [photo(kind, number) for number in range(first, first + count)]


def save_photos(folder, kind, count, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(photos(kind, count, first), first):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def encoded(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def make_graph(seed, width):
    """One random convolution, rectified and pooled."""
    random = np.random.default_rng(seed)
    constants = {"w": random.normal(0, 0.01, (width, 3, 3, 3)), "b": random.normal(0, 1, width), "grey": np.array(128)}
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["floats", "grey"], ["centred"]),
        helper.make_node("Transpose", ["centred"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "w", "b"], ["maps"]),
        helper.make_node("Relu", ["maps"], ["rectified"]),
        helper.make_node("GlobalAveragePool", ["rectified"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("LpNormalization", ["features"], ["embeddings"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "stripes",
        [helper.make_tensor_value_info("images", TensorProto.UINT8, ["N", SIZE, SIZE, 3])],
        [helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, ["N", width])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def make_bundle(seed=0, base=BASE, width=48):
    graph, preprocessing = make_graph(seed, width), Preprocessing(SIZE)
    embed = OnnxRuntimeBackend(graph).embed
    probes, _ = preprocessing.read_all(photos("probe", 2))
    statistics = fit_base(embed, preprocessing, {name: photos(name, 40) for name in base}) if base else None
    return Bundle(graph, preprocessing, "fp32", f"stripes {seed}", probes, embed(probes), statistics)
