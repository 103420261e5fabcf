"""Saving nested dicts and lists of arrays, without pickle.

A checkpoint is an .npz archive. Its member `minigrad` holds UTF-8 JSON, {"version": 1, "state": node}, where a
node is null, a boolean, a number, a string, or an object with one key:

    {"dict": [[key, node], ...]}   {"list": [node, ...]}   {"tuple": [node, ...]}
    {"array": member}              {"scalar": member}      for an ndarray, and for a NumPy scalar

The JSON may also have "metadata": [[keys, node], ...], for the `_metadata` of the state_dict that those keys lead to.
"""

import json
import math
import os
import time
import uuid
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.errors import CheckpointError

VERSION = 1
MAX_BYTES = 4 << 30
_INDEX = "minigrad"
_ANY_VERSION = object()
_PAUSES = [0.01 * 2**attempt for attempt in range(9)]  # Five seconds in all.


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write dicts, lists and tuples of arrays, numbers and strings to exactly this path.

    The old file stays whole until the new one is complete.
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"save takes the state and then a path, but the path is a {type(path).__name__}.")
    replace(state, path, _ANY_VERSION)


def version_of(path: str | os.PathLike[str]) -> Any:
    """Something that changes whenever the file is replaced, or None if there is no file."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def replace(state: Any, path: str | os.PathLike[str], version: Any) -> Any:
    """`save`, unless someone else has written the file since `version`. Returns the new version."""
    members, target = _members(state, path), Path(path).resolve()  # Through a link, so that the link survives.
    if target.exists() and not target.is_file():
        raise CheckpointError(f"Cannot save {path}: it is not a regular file. Give a file name.")
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise CheckpointError(f"Cannot save {path}: the file is read-only. Choose another path, or make it writable.")
    busy = CheckpointError(f"Cannot save {path}: another run or process is writing to it. Give each its own path.")
    prefix = f".minigrad-{zlib.crc32(os.fsencode(target.name)):08x}-"
    draft = target.with_name(f"{prefix}{uuid.uuid4().hex}.tmp")
    try:
        for abandoned in target.parent.glob(f"{prefix}*.tmp"):  # A save that was killed leaves its draft.
            abandoned.unlink(missing_ok=True)
        with draft.open("xb") as file:
            if target.exists():
                os.chmod(draft, target.stat().st_mode)
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        written = version_of(draft)
        for pause in (*_PAUSES, None):
            if written is None or version not in (_ANY_VERSION, version_of(target)):
                raise busy
            try:
                os.replace(draft, target)
                break
            except PermissionError:  # Windows refuses while another program, such as a virus scanner, has it open.
                if pause is None:
                    raise
                time.sleep(pause)
    except OSError as error:
        raise type(error)(error.errno, f"Cannot save the checkpoint: {error.strerror or error}", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    return written


def _members(state: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arrays of the archive, its index among them."""
    arrays: dict[str, Any] = {}
    metadata: list[Any] = []

    def leaf(value: Any, keys: tree.Path) -> Any:
        value = value.numpy() if isinstance(value, Tensor) else value
        if isinstance(value, np.ndarray | np.generic):
            _check_array(value, keys)
            member = f"arr_{len(arrays)}"
            arrays[member] = np.asarray(value)
            return {"array" if isinstance(value, np.ndarray) else "scalar": member}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        has_state = hasattr(value, "state_dict")
        fix = "Save its .state_dict()." if has_state else "Use arrays, numbers, text, lists and dicts."
        raise CheckpointError(f"Cannot save state{tree.subscripts(keys)}, which is a {type(value).__name__}. {fix}")

    def join(container: Any, items: list[Any], keys: tree.Path) -> Any:
        if isinstance(container, Mapping) and hasattr(container, "_metadata"):
            metadata.append([list(map(_plain_key, keys)), encoded(container._metadata)])
        return _container(container, items, keys)

    def encoded(value: Any) -> Any:
        return tree.fold(value, leaf, join, lambda each: tree.branches(each) is not None)

    try:
        index = json.dumps({"version": VERSION, "state": encoded(state)} | ({"metadata": metadata} if metadata else {}))
    except RecursionError:
        raise CheckpointError(f"Cannot save {path}: the state contains itself, or is nested too deeply.") from None
    return arrays | {_INDEX: np.frombuffer(index.encode(), np.uint8)}


def _check_array(array: Any, keys: tree.Path) -> None:
    where, npy = f"state{tree.subscripts(keys)}", np.lib.format
    if array.dtype.hasobject or np.ma.is_masked(array):
        raise CheckpointError(f"Cannot save {where}: it holds objects or masked entries. Convert it to numbers.")
    if array.dtype.isbuiltin == 2 or npy.descr_to_dtype(npy.dtype_to_descr(array.dtype)) != array.dtype:
        raise CheckpointError(f"Cannot save {where}: NumPy's files have no {array.dtype}. Convert it to float32.")


def _plain_key(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _container(container: Any, items: list[Any], keys: tree.Path) -> Any:
    if not isinstance(container, Mapping):
        return {"list" if isinstance(container, list) else "tuple": items}
    names = list(map(_plain_key, container))
    if not all(isinstance(name, str | int | float) for name in names):
        raise CheckpointError(f"Cannot save state{tree.subscripts(keys)}: its keys must be strings or numbers.")
    return {"dict": [list(pair) for pair in zip(names, items)]}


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
    metadata = {tuple(keys): node for keys, node in index.get("metadata", ())}

    def decoded(node: Any, keys: tree.Path) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            mapping: Any = {key: decoded(item, (*keys, key)) for key, item in content}
            if keys in metadata:
                mapping = OrderedDict(mapping)
                mapping._metadata = decoded(metadata.pop(keys), (None,))
            return mapping
        if kind not in ("array", "scalar"):
            return {"list": list, "tuple": tuple}[kind](decoded(item, (*keys, i)) for i, item in enumerate(content))
        if content in used:  # Repeats would let a small file get past the limit.
            raise ValueError(f"{content} is used twice")
        used.add(content)
        return _array(archive, content) if kind == "array" else _array(archive, content)[()]

    return decoded(index["state"], ())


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
