"""
Reads and writes SB3's zip archive with two additional files.

``learning_state.json`` is a tree of all training state other than the policies' weights. An array or a tensor in that
tree is replaced by ``{"array": path}`` or ``{"tensor": path}``, and stored under ``path`` in ``learning_state.npz``.
"""

import io
import json
import pathlib
import shutil
import stat
import uuid
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.save_util import open_path

TREE_FILENAME, ARRAYS_FILENAME = "learning_state.json", "learning_state.npz"
# Parameter names of `np.savez`, which cannot name an array
RESERVED_PATHS = ("file", "allow_pickle")

type Target = str | pathlib.Path | io.BufferedIOBase


def _open_target(path: Target, mode: str) -> Any:
    """Return a context manager for the file. It does not close a file object that the caller opened."""
    file = open_path(path, mode, suffix="zip")
    return file if isinstance(path, (str, pathlib.Path)) else nullcontext(file)


def add_state(archive: io.BytesIO, state: dict[str, Any]) -> None:
    """Append a tree of dicts and lists, whose leaves are arrays, tensors or JSON values, to an archive of SB3's."""
    arrays: dict[str, Any] = {}

    def extract_arrays(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: extract_arrays(child, f"{path}/{key}".lstrip("/")) for key, child in value.items()}
        if isinstance(value, (list, tuple)):
            return [extract_arrays(child, f"{path}/{index}") for index, child in enumerate(value)]
        if not isinstance(value, (np.ndarray, th.Tensor)):
            return value
        # A key that contains "/" can produce a duplicate path
        while path in arrays or path in RESERVED_PATHS:
            path += "_"
        arrays[path] = value.numpy(force=True) if isinstance(value, th.Tensor) else value
        return {"tensor" if isinstance(value, th.Tensor) else "array": path}

    tree, npz_buffer = json.dumps(extract_arrays(state, ""), default=np.generic.item), io.BytesIO()
    np.savez(npz_buffer, **arrays)
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr(TREE_FILENAME, tree)
        file.writestr(ARRAYS_FILENAME, npz_buffer.getbuffer())


def write_archive(path: Target, archive: io.BytesIO) -> None:
    """Write ``archive`` to ``path``. A regular file is replaced atomically, so an interruption leaves it intact."""
    if not isinstance(path, (str, pathlib.Path)):
        _write_buffer(path, archive)
        return
    path = pathlib.Path(path)
    target = (path if path.suffix else pathlib.Path(f"{path}.zip")).resolve()
    if target.exists() and not target.is_file():
        _write_buffer(path, archive)
        return
    temporary_path = target.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        if target.exists():
            # `replace` neither checks nor preserves the permissions of the target
            target.open("r+b").close()
            temporary_path.touch(mode=stat.S_IRUSR | stat.S_IWUSR)
        _write_buffer(temporary_path, archive)
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _write_buffer(path: Target, archive: io.BytesIO) -> None:
    with _open_target(path, "w") as file:
        file.write(archive.getbuffer())


class _FileContents(io.BytesIO):
    """A file's bytes, which error messages show as its path."""

    path: Target

    def __str__(self) -> str:
        return str(self.path)


@contextmanager
def read_archive(path: Target, members: Collection[str]) -> Iterator[io.BytesIO]:
    """
    Read a saved model once, so that a concurrent ``save`` cannot mix the members of two versions.

    A ``ValueError`` names a member that fails its checksum or, if the block fails, one that cannot be parsed.

    :param members: Those that SB3 reads
    """
    with _open_target(path, "r") as file:
        file.seek(0)
        contents = _FileContents(file.read())
    contents.path = path
    with open_archive(contents) as archive:
        # `torch.load` seeks within a member, which disables the check of its CRC
        if name := archive.testzip():
            raise ValueError(f"{path} is corrupted: its member {name!r} fails its checksum.")
        present = {*members, TREE_FILENAME, ARRAYS_FILENAME}.intersection(archive.namelist())
    try:
        yield contents
    except Exception as failure:
        # SB3 reports missing weights as a `KeyError` about the optimizer
        with open_archive(contents) as archive:
            for name in members if isinstance(failure, KeyError) else present:
                try:
                    _parse_member(name, archive.read(name))
                except Exception as error:
                    raise ValueError(f"{path} is corrupted: cannot read its member {name!r}: {error}") from error
        raise


def _parse_member(name: str, data: bytes) -> Any:
    if name.endswith(".pth"):
        return th.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return _load_arrays(data) if name == ARRAYS_FILENAME else json.loads(data)


def _load_arrays(data: bytes) -> Any:
    # The header of a structured array lists every key of a Dict observation
    return np.load(io.BytesIO(data), max_header_size=2**20)


@contextmanager
def open_archive(path: Target) -> Iterator[zipfile.ZipFile]:
    """Open a saved model for reading. An invalid zip file, or a ``KeyError`` in the block, raises ``ValueError``."""
    try:
        with _open_target(path, "r") as file, zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is corrupted: {error}") from error


def read_state(path: Target) -> dict[str, Any]:
    """Return the ``state`` that was passed to ``add_state``, with tensors on the CPU and tuples as lists."""
    with open_archive(path) as archive:
        arrays = _load_arrays(archive.read(ARRAYS_FILENAME))

        def restore_array(node: dict[str, Any]) -> Any:
            match node:
                case {"array": str(array_path)} if len(node) == 1:
                    return arrays[array_path]
                case {"tensor": str(array_path)} if len(node) == 1:
                    return th.from_numpy(arrays[array_path])
            return node

        return json.loads(archive.read(TREE_FILENAME), object_hook=restore_array)
