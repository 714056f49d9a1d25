"""As much of TensorRT as the runner uses. A plan is an ONNX graph, which ONNX Runtime runs in the stream's order."""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

libcuda = ctypes.CDLL("libcuda.so.1")
queued = []  # the driver holds bare pointers to these


def enqueue(stream, work):
    queued.append(callback := ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: work()))
    return libcuda.cuLaunchHostFunc(ctypes.c_void_p(stream), callback, None) == 0


class Engine:
    def __init__(self, plan):
        graph = onnx.load_from_string(plan).graph
        self.session, self.inputs = onnxruntime.InferenceSession(plan), [value.name for value in graph.input]
        self.tensors = {value.name: value.type.tensor_type for value in (*graph.output, *graph.input)}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return "input" if name in self.inputs else "output"

    def get_tensor_dtype(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self.tensors[name].elem_type)

    def create_execution_context(self):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.arrays = engine, {}

    def set_input_shape(self, name, shape):
        self.batch = shape[0]
        return shape == self.get_tensor_shape(name)

    def get_tensor_shape(self, name):
        return tuple(size.dim_value or self.batch for size in self.engine.tensors[name].shape.dim)

    def set_tensor_address(self, name, address):
        element = np.ctypeslib.as_ctypes_type(self.engine.get_tensor_dtype(name))
        self.arrays[name] = np.ctypeslib.as_array(
            ctypes.cast(address, ctypes.POINTER(element)), self.get_tensor_shape(name)
        )

    def execute_async_v3(self, stream):
        return enqueue(stream, self.compute)

    def compute(self):
        session, inputs = self.engine.session, {name: self.arrays[name] for name in self.engine.inputs}
        for output, values in zip(session.get_outputs(), session.run(None, inputs), strict=True):
            self.arrays[output.name][...] = values


tensorrt = SimpleNamespace(
    __name__="tensorrt",
    __version__="10.3.0",
    ILogger=object,
    Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: Engine(plan) if plan else None),
    TensorIOMode=SimpleNamespace(INPUT="input"),
    nptype=np.dtype,
)
