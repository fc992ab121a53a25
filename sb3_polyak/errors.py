"""The package's warnings, and the mistakes that the command reports without a traceback."""

import os
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

# Gymnasium's own instructions fail in a virtual environment: pip's isolated builds cannot import the swig package
BOX2D_MESSAGE = (
    "Box2D is missing. It builds from source with a C++ compiler. Run: "
    'pip install swig setuptools && pip install --no-build-isolation "gymnasium[box2d]"'
)


class NoSignalWarning(UserWarning):
    """The policy has long had nothing to learn from."""


class UsageError(Exception):
    """A config, a flag or the installation is wrong. The message says how to mend it."""


class MissingExtraError(UsageError, ImportError):
    """A part of one of the extras is not installed."""


class IncompatibleBytecodeError(UsageError, ValueError):
    """
    A saved model contains bytecode from another Python version.

    :param entry_names: The entries that ``custom_objects`` must replace
    """

    def __init__(self, message: str, entry_names: Sequence[str] = ()):
        super().__init__(message)
        self.entry_names = entry_names


def warn_caller(message: str) -> None:
    """Issue a ``UserWarning`` that points to the first caller outside this package."""
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__),), stacklevel=2)


def require(extra: str, *modules: str) -> None:
    """Refuse to go on without these modules of an extra."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(f'{module} is missing. In your clone of sb3-polyak, run: pip install ".[{extra}]"')


def is_caused_by_missing_module(error: BaseException | None, module: str) -> bool:
    """Return True if ``error``, or an exception in its ``__cause__`` chain, is a failure to find ``module``."""
    if error is None:
        return False
    is_match = isinstance(error, ModuleNotFoundError) and error.name == module
    return is_match or is_caused_by_missing_module(error.__cause__, module)
