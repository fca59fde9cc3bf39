"""Nested training state as JSON plus named tensors, so that loading never runs code."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def flatten(state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """Split `state` into a JSON tree and the tensors that the tree names."""
    tensors: dict[str, torch.Tensor] = {}
    seen: dict[tuple[Any, ...], dict[str, Any]] = {}

    def encode_tensor(tensor: torch.Tensor) -> dict[str, Any]:
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity not in seen or not tensor.numel():
            # Stored in memory order: the layout decides how optimizers flatten a tensor.
            order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            name = str(len(tensors))
            tensors[name] = tensor.detach().permute(order)
            seen[identity] = {"tensor": name, "order": order}
        return seen[identity]

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float):
            return {"float": value.hex()}
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, torch.Tensor):
            return encode_tensor(value)
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, list):
            return [encode(item) for item in value]
        raise TypeError(
            f"a checkpoint cannot hold a {type(value).__name__}; use dicts, lists, tuples, "
            "numbers, strings, None and tensors"
        )

    return encode(state), tensors


def unflatten(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The inverse of `flatten`. Tensors that were the same still share their memory."""
    match tree:
        case list():
            return [unflatten(item, tensors) for item in tree]
        case {"float": text}:
            return float.fromhex(text)
        case {"tuple": items}:
            return tuple(unflatten(items, tensors))
        case {"dict": pairs}:
            return dict(unflatten(pairs, tensors))
        case {"tensor": name, "order": order}:
            return tensors[name].permute([order.index(axis) for axis in range(len(order))])
    return tree
