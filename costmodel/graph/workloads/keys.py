"""Workload keys: `[name, arguments...]` as JSON, where the name may be a hash."""

import json
import numbers
import re
from functools import lru_cache
from typing import Any

from costmodel.graph.tensor import Tensor

_TENSOR = "TENSOR"


def parts_of(key: str) -> list[Any] | None:
    """The name and the arguments; None if this is no such key."""
    try:
        parts = json.loads(key)
    except (ValueError, RecursionError):
        return None
    return parts if isinstance(parts, list) and parts and isinstance(parts[0], str) else None


def is_hash(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{32,64}", name) is not None


@lru_cache(maxsize=1 << 14)
def canonical(key: str) -> str:
    """The form of a workload key that is equal for all its spellings.

    After a hash, TVM has written the shapes both flat and nested.

    >>> canonical('["' + "f" * 32 + '", [1, 128], [128]]')[35:]
    ',1,128,128]'
    """
    parts, bare = parts_of(key), key.replace(" ", "")
    return "[" + ",".join(filter(None, re.split(r"[\[\],]+", bare))) + "]" if parts and is_hash(parts[0]) else bare


def plain(value: Any) -> Any:
    """An argument with Python's numbers in place of NumPy's."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return tuple(plain(value.tolist())) if getattr(value, "ndim", 0) else value.tolist()
    if hasattr(value, "itemsize") and (isinstance(value, type) or hasattr(value, "name")):  # one of NumPy's types
        return value.__name__ if isinstance(value, type) else value.name
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, int) else value


def written(name: str, arguments: list[Any]) -> str:
    """A tensor among the arguments is spelled as TVM spells it."""

    def tensor(value: Any) -> Any:
        if isinstance(value, Tensor):
            return [_TENSOR, value.shape, value.dtype]
        raise TypeError(f"a workload key cannot hold the argument {value!r:.80}")

    return json.dumps([name, *arguments], default=tensor)
