"""Saving nested dicts and lists of arrays, without pickle.

A checkpoint is an .npz archive. Its member `minigrad` holds UTF-8 JSON, {"version": 1, "state": node}, where a
node is null, a boolean, a number, a string, or an object with one key:

    {"dict": [[key, node], ...]}   {"list": [node, ...]}   {"tuple": [node, ...]}
    {"array": member}              {"scalar": member}      for an ndarray, and for a NumPy scalar
"""

import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.errors import CheckpointError

VERSION = 1
MAX_BYTES = 4 << 30
_INDEX = "minigrad"


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write dicts, lists and tuples of arrays, numbers and strings to exactly this path.

    The old file stays whole until the new one is complete.
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"save takes the state and then a path, but the path is a {type(path).__name__}.")
    arrays: dict[str, Any] = {}
    try:
        index = json.dumps({"version": VERSION, "state": _encoded(state, arrays, "state")})
    except RecursionError:
        raise CheckpointError(f"Cannot save {path}: the state contains itself, or is nested too deeply.") from None
    arrays[_INDEX] = np.frombuffer(index.encode(), np.uint8)

    target = Path(path).resolve()  # Through a link, so that the link survives.
    if target.exists() and not target.is_file():
        raise CheckpointError(f"Cannot save {path}: it is not a regular file. Give a file name.")
    draft = target.with_name(f".minigrad-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise type(error)(error.errno, f"Cannot save the checkpoint: {error.strerror or error}", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _encoded(value: Any, arrays: dict[str, Any], where: str) -> Any:
    if isinstance(value, Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or np.ma.is_masked(value):
            raise CheckpointError(f"Cannot save {where}: it holds objects or masked entries. Convert it to numbers.")
        member = f"arr_{len(arrays)}"
        arrays[member] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": member}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        if not all(isinstance(key, str | int | float) for key in keys):
            raise CheckpointError(f"Cannot save {where}: its keys must be strings or numbers.")
        return {"dict": [[key, _encoded(item, arrays, f"{where}[{key!r}]")] for key, item in zip(keys, value.values())]}
    if isinstance(value, list | tuple):
        items = [_encoded(item, arrays, f"{where}[{i}]") for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    fix = "Save its .state_dict()." if hasattr(value, "state_dict") else "Use arrays, numbers, text, lists and dicts."
    raise CheckpointError(f"Cannot save {where}, which is a {type(value).__name__}. {fix}")


def load(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> Any:
    """Read what `save` wrote. A file that declares more than `max_bytes` of data is refused unread."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, max_bytes)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load {path}: {error}") from None
        except Exception as error:  # Damage surfaces as almost any kind of error, from zipfile, NumPy or json.
            file.seek(0)
            if file.read(2) != b"PK":
                raise CheckpointError(f"Cannot load {path}: it is not a checkpoint written by mg.save.") from error
            raise CheckpointError(f"Cannot load {path}: it is damaged or cut short ({error}). Use a backup.") from error


def _read(archive: zipfile.ZipFile, max_bytes: int) -> Any:
    declared = sum(member.file_size for member in archive.infolist())
    if declared > max_bytes:
        raise CheckpointError(
            f"it declares {declared:,} bytes, over the limit of {max_bytes:,}. If you trust it, raise max_bytes."
        )
    if f"{_INDEX}.npy" not in archive.namelist():
        raise CheckpointError("it is not a checkpoint written by mg.save. For a plain .npz file, use np.load.")
    index = json.loads(_array(archive, _INDEX).tobytes())
    if index["version"] != VERSION:
        raise CheckpointError(
            f"it has format version {index['version']}, and this minigrad reads {VERSION}. Use a newer minigrad."
        )
    used: set[str] = set()

    def decoded(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            return {key: decoded(item) for key, item in content}
        if kind not in ("array", "scalar"):
            return {"list": list, "tuple": tuple}[kind](map(decoded, content))
        if content in used:  # Repeats would let a small file get past the limit.
            raise ValueError(f"{content} is used twice")
        used.add(content)
        return _array(archive, content) if kind == "array" else _array(archive, content)[()]

    return decoded(index["state"])


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    member, npy = archive.getinfo(f"{name}.npy"), np.lib.format
    with archive.open(member) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise CheckpointError("it holds pickled objects, which minigrad never loads.")
        if stream.tell() + size != member.file_size:
            raise ValueError(f"{name} declares {size:,} bytes, but holds {member.file_size - stream.tell():,}")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
