"""The ``KEY=VALUE`` tokens of the benchmark and the ``KEY:VALUE`` tokens of the zoo."""

import ast
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import yaml

from sb3_polyak.errors import UsageError
from sb3_polyak.parsing.yaml_loader import ConfigLoader, is_ambiguous

# YAML would parse these as strings
CONSTANTS = {"None": None, "none": None, "inf": math.inf}


def split_pairs(words: Iterable[str], separator: str, owner: str) -> dict[str, str]:
    """:param owner: The flag or name that the tokens follow, for error messages"""
    texts: dict[str, str] = {}
    for word in words:
        key, _, text = word.partition(separator)
        if not (key and text):
            raise UsageError(f"{owner} takes tokens of the form key{separator}value, with no space, not {word!r}.")
        if key in texts:
            raise UsageError(f"{owner} was given `{key}` twice. Remove one.")
        texts[key] = text
    return texts


def check_no_xor(subject: str, text: str) -> None:
    """Raise ``UsageError`` if ``text`` is a Python expression with ``^``, which users mistake for a power."""
    with suppress(SyntaxError):
        if any(isinstance(node, ast.BitXor) for node in ast.walk(ast.parse(text.strip(), mode="eval"))):
            raise UsageError(f"{subject}: in {text}, ^ is Python's XOR. For a power, write {text.replace('^', '**')}.")


def read_value(key: str, text: str, names: Mapping[str, Any] | None = None) -> Any:
    """
    Parse a value as Python, or else as YAML, so that a string needs no quotes.

    :param names: The globals for the Python expression
    """
    if is_ambiguous(key, text):
        raise UsageError(f"`{key}` of {text} is ambiguous. Write {text.replace('.', '_')}.")
    check_no_xor(f"`{key}`", text)
    try:
        if not text.isidentifier():
            with suppress(NameError, SyntaxError):
                return eval(text, dict(names or {}))
        return CONSTANTS[text] if text in CONSTANTS else yaml.load(text, ConfigLoader)
    except Exception as error:  # The user's Python may raise anything.
        raise UsageError(f"Cannot read the value of `{key}`, {text}, as Python or as YAML: {error}") from error
