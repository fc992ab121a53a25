"""
Detect bytecode from another Python version in a saved model, before anything is unpickled.

cloudpickle serializes lambdas, closures, and functions and classes defined in ``__main__`` as bytecode. Bytecode is
specific to a minor version of Python, and running it on another one can crash the interpreter.
"""

import base64
import json
import pickletools
import re
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

from sb3_polyak.errors import IncompatibleBytecodeError


def resolve_custom_objects(
    archive: zipfile.ZipFile, custom_objects: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """
    Return the ``custom_objects`` with which SB3 loads ``archive`` without unpickling incompatible bytecode.

    :param archive: A saved model
    :param custom_objects: The argument of ``load``
    :param overrides: The ``**kwargs`` of ``load``. SB3 unpickles an entry before it applies its override, so the
        overrides of incompatible entries are added to the result.
    :raises IncompatibleBytecodeError: If an entry has incompatible bytecode and no replacement
    """
    saved_version, current_version = _read_python_version(archive), "{}.{}".format(*sys.version_info)
    if saved_version == current_version:
        return dict(custom_objects)
    entries = json.loads(archive.read("data"))
    incompatible = [name for name, entry in entries.items() if name not in custom_objects and _has_bytecode(entry)]
    if missing := [name for name in incompatible if name not in overrides]:
        replacements = ", ".join(f'"{name}": ...' for name in missing)
        message = (
            f"The model was saved on Python {saved_version or '(unknown version)'} with bytecode in "
            f"{', '.join(f'`{name}`' for name in missing)}, which can crash Python {current_version}. "
            "Lambdas, closures and definitions in `__main__` are saved as bytecode. "
            f"Pass the original values to load() as custom_objects={{{replacements}}}, then save the model again."
        )
        details = "".join(_describe_saved_dict(name, entries[name]) for name in missing)
        raise IncompatibleBytecodeError(message + details, missing)
    return {name: overrides[name] for name in incompatible} | dict(custom_objects)


def _read_python_version(archive: zipfile.ZipFile) -> str | None:
    """Return the ``major.minor`` version that SB3 recorded in ``archive``, if any."""
    if "system_info.txt" not in archive.namelist():
        return None
    match = re.search(rb"^- Python: (\d+\.\d+)", archive.read("system_info.txt"), re.MULTILINE)
    return match[1].decode() if match else None


def _has_bytecode(entry: Any) -> bool:
    """Return True if ``entry`` is a pickle that constructs a code object. The pickle is parsed, not executed."""
    if not (isinstance(entry, dict) and ":serialized:" in entry):
        return False
    opcodes = pickletools.genops(base64.b64decode(entry[":serialized:"]))
    # cloudpickle refers to the class of code objects as `_builtin_type("CodeType")`
    return {"_builtin_type", "CodeType"} <= {argument for _, argument, _ in opcodes if isinstance(argument, str)}


def _describe_saved_dict(name: str, entry: dict[str, Any]) -> str:
    """Format the readable copy that SB3 saves of a dict such as ``policy_kwargs``, which must be replaced whole."""
    if entry.get(":type:") != str(dict):
        return ""
    items = {key: value for key, value in entry.items() if key not in (":type:", ":serialized:")}
    return f"\nThe saved `{name}` is {items}."
