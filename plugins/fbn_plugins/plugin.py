"""The TensorRT plugin `fbn::FilterBankConv`, a Python `IPluginV3` that launches a `Convolution`.

Its inputs are the data, canonical filters (K, k·k·groups·C), a bias (K,) and, if there is one, a residual.
Its fields are `Bank.attributes`, `relu` and `fourier`. Filters are tensors, since Python cannot read an FP16 field.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fbn_plugins import driver
from fbn_plugins.bank import DOMAIN, OP_TYPE, PLUGIN_VERSION, Bank
from fbn_plugins.convolution import Convolution

_INTEGERS = ("size", "form", "lifting", "stride", "padding", "relu", "fourier")
_FIELDS = {"transforms": "float32"} | dict.fromkeys(_INTEGERS, "int32")
_FILTERS, _BIAS, _RESIDUAL = 1, 2, 3  # places among the inputs


@cache
def register(trt: Any) -> Any:
    """Register the plugin with the module `tensorrt` or `tensorrt_rtx`, before parsing or deserialising.

    Returns the creator, which the cache keeps alive for TensorRT. The classes are made here because their
    bases belong to that module.
    """
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Fields:
        """A collection holds bare pointers to its fields' names and arrays, so they must all live as long."""

        def __init__(self, arrays: dict[str, np.ndarray]) -> None:
            kinds = {name: getattr(trt.PluginFieldType, dtype.upper()) for name, dtype in _FIELDS.items()}
            self.arrays = arrays
            self.fields = [trt.PluginField(name, arrays[name], kinds[name]) for name in _FIELDS]
            self.collection = trt.PluginFieldCollection(self.fields)

    class FilterBankPlugin(*bases):  # type: ignore[misc]
        def __init__(self, fields: Fields) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = OP_TYPE, PLUGIN_VERSION, DOMAIN
            self.num_outputs = 1
            self.fields = fields
            self.bank = Bank.from_attributes(fields.arrays)
            self.relu, self.fourier = (bool(fields.arrays[name][0]) for name in ("relu", "fourier"))

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return FilterBankPlugin(self.fields)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.fields.collection

        def get_output_data_types(self, input_types: Sequence) -> list:
            return [input_types[0]]

        def get_output_shapes(self, inputs: Sequence, shape_inputs: Sequence, builder: Any) -> list:
            def apply(operation: str, length: Any, number: int) -> Any:
                return builder.operation(getattr(trt.DimensionOperation, operation), length, builder.constant(number))

            bank, shape = self.bank, trt.DimsExprs(inputs[0])
            shape[1] = apply("PROD", inputs[_FILTERS][0], bank.copies)
            for axis in (2, 3):
                padded = apply("SUM", inputs[0][axis], 2 * bank.padding + bank.stride)
                shape[axis] = apply("FLOOR_DIV", apply("SUB", padded, bank.size), bank.stride)
            return [shape]

        def supports_format_combination(self, place: int, tensors: Sequence, num_inputs: int) -> bool:
            # HWC8 is what TensorRT's own FP16 convolutions use, so nothing is reformatted between them and us.
            tensor, dtype = tensors[place].desc, tensors[0].desc.type
            vectorised = dtype == trt.float16 and place not in (_FILTERS, _BIAS)
            wanted = trt.TensorFormat.HWC8 if vectorised else trt.TensorFormat.LINEAR
            return dtype in (trt.float32, trt.float16) and tensor.type == dtype and tensor.format == wanted

        def configure_plugin(self, inputs: Sequence, outputs: Sequence) -> None:
            """Nothing is prepared while building, so an engine can be built without a GPU."""

        def set_tactic(self, tactic: int) -> None:
            """There is one tactic."""

        def on_shape_change(self, inputs: Sequence, outputs: Sequence) -> None:
            driver.load(self._convolution(inputs).kernel)  # here, so that `enqueue` only launches

        def enqueue(
            self,
            descs: Sequence,
            output_descs: Sequence,
            inputs: Sequence,
            outputs: Sequence,
            scratch: int,
            stream: int,
        ) -> None:
            batch, _, height, width = descs[0].dims
            addresses = (*inputs[:_RESIDUAL], inputs[_RESIDUAL] if len(inputs) > _RESIDUAL else 0, outputs[0])
            if batch:
                driver.submit(self._convolution(descs).launch(addresses, batch, height, width), stream)

        def _convolution(self, descs: Sequence) -> Convolution:
            dtype, layout = ("float16", "hwc8") if descs[0].type == trt.float16 else ("float32", "planar")
            channels, filters = descs[0].dims[1] // self.bank.groups, descs[_FILTERS].dims[0]
            return Convolution(self.bank, channels, filters, dtype, layout, self.relu, self.fourier)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = OP_TYPE, PLUGIN_VERSION, DOMAIN
            self.fields = Fields({name: np.empty(0, dtype) for name, dtype in _FIELDS.items()})
            self.field_names = self.fields.collection

        def create_plugin(self, name: str, fields: Sequence, phase: Any) -> Any:
            arrays = {
                field.name: np.array(field.data, _FIELDS[field.name]) for field in fields if field.name in _FIELDS
            }
            return FilterBankPlugin(Fields(arrays))

    creator = Creator()
    if not trt.get_plugin_registry().register_creator(creator, DOMAIN):
        raise RuntimeError(f"TensorRT already has another plugin called {DOMAIN}::{OP_TYPE}.")
    return creator
