"""Safetensors files that carry a JSON record, a format version and a checksum. Nothing is unpickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fbn_plugins.files import atomic_write
from fbn_runtime.errors import FbnError, check_version

FORMAT = 1


def write_tensors(path: Path, kind: str, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"kind": kind, "format": FORMAT, "record": record, "sha256": digest(record, tensors)}
    # One key, since safetensors writes several in a random order and equal runs should give equal files.
    content = safetensors.torch.save(tensors, {"fbn": json.dumps(header)})
    with atomic_write(path) as file:
        file.write(content)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The record and the tensors of a file of this `kind`, exactly as they were written."""
    if not path.is_file():
        raise FbnError(f"There is no {kind} at {path}. `fbn-train --data DIR` writes one.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("fbn", "{}"))
            if header.get("kind") != kind:
                raise FbnError(f"{path} holds tensors, but it is not a {kind} that fbn-train wrote.")
            check_version(path, kind, header["format"], FORMAT)
            # Copies, as the originals are mapped from a file that someone may overwrite.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["sha256"] != digest(header["record"], tensors):
            raise ValueError("its checksum is wrong")
        return header["record"], tensors
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise FbnError(f"{path} is damaged or is no {kind} ({error}). Copy it again, or retrain.") from error


def digest(record: Any, tensors: Mapping[str, Tensor]) -> str:
    """A hash of a JSON value and of contiguous CPU tensors."""
    sha = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        sha.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():  # an empty one from NumPy has strides that cannot be viewed as bytes
            sha.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
