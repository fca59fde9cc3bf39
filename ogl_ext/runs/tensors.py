"""Safetensors files with a kind, a version, JSON metadata and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ogl_ext.errors import InputError
from ogl_ext.runs.files import FORMAT_VERSION, check_version, write_bytes

# Safetensors writes its metadata entries in a random order. With a single entry, equal content
# gives equal bytes.
_ENTRY = "ogl_ext"


def save_tensors(
    path: str | Path, tensors: Mapping[str, torch.Tensor], kind: str, metadata: Mapping[str, Any]
) -> None:
    """Write atomically. Tensors may be on any device, in any layout, and may share memory."""
    stored = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    header = {"format_version": FORMAT_VERSION, "kind": kind, "metadata": dict(metadata)}
    header["sha256"] = _checksum(header, stored)
    write_bytes(path, safetensors.torch.save(stored, {_ENTRY: json.dumps(header)}))


def load_tensors(path: str | Path, kind: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The CPU tensors and the metadata of a file that `save_tensors` wrote."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such {kind} file. Check the path.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            entry = (file.metadata() or {}).get(_ENTRY)
            names = file.keys() if entry else []
            # Cloned, so that nothing keeps the file mapped.
            tensors = {name: file.get_tensor(name).clone() for name in names}
        header = json.loads(entry) if entry else None
    except (safetensors.SafetensorError, OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path}: damaged, or not a {kind} file ({error}). Check the path, or restore it."
        ) from error
    if not isinstance(header, dict):
        raise InputError(f"{path}: not written by ogl_ext. Give a run's {kind} file.")
    check_version(path, header.get("format_version"))
    if header.pop("sha256", None) != _checksum(header, tensors):
        raise InputError(f"{path}: damaged (the checksum differs). Restore it from a copy.")
    if header.get("kind") != kind:
        raise InputError(f"{path}: holds a {header.get('kind')}. Give a run's {kind} file.")
    return tensors, header["metadata"]


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
