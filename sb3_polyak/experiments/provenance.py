"""Identify the code that a job runs, so that a cached result is reused only for the same code."""

import ast
import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym

from sb3_polyak.experiments.algorithms import is_package_algorithm

PACKAGE = Path(__file__).parents[1]
# The import names of the baselines, the simulators and the numerical libraries
LIBRARIES = ("stable_baselines3", "sb3_contrib", "gymnasium", "mujoco", "Box2D", "torch", "numpy", "scipy")


def describe_code(*functions: Callable, algorithm: str = "twin_polyak_pg") -> dict[str, str]:
    """
    Return the part of a job's cache key that identifies its code and libraries.

    :param functions: The functions that the job may call
    :param algorithm: A baseline's key omits the source of this package's algorithms
    """
    modules = sorted({function.__module__ for function in functions})
    libraries = get_versions(*LIBRARIES, *("sbx", "jax", "jaxlib") * algorithm.startswith("sbx_"))
    return (
        libraries
        | describe_experiment_code(*modules)
        | (describe_package_code() if is_package_algorithm(algorithm) else {})
    )


def hash_sources(files: Iterable[Path]) -> str:
    """Return a short digest of the files' contents, independent of their paths."""
    contents = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


def get_versions(*modules: str) -> dict[str, str]:
    """Return the versions of the distributions that provide ``modules``, such as ``box2d-py`` for ``Box2D``."""
    distribution_versions = {}
    for module in modules:
        for distribution in _get_distributions().get(module, [module]):
            with suppress(metadata.PackageNotFoundError):
                distribution_versions[distribution] = metadata.version(distribution)
    return distribution_versions


@cache
def _get_distributions() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


@cache
def describe_experiment_code(*modules: str) -> dict[str, str]:
    """Return the Python version, and a digest of ``modules`` and the modules of ``experiments`` that they import."""
    files: set[Path] = set()
    pending = list(modules)
    while pending:
        name = pending.pop()
        file = PACKAGE.joinpath(*name.split(".")[1:]).with_suffix(".py")
        if name.startswith(f"{__package__}.") and file.is_file() and file not in files:
            files.add(file)
            pending += _list_imports(file)
    return {"python": "{}.{}".format(*sys.version_info), "experiment": hash_sources(files)}


@cache  # A process keeps running the code that it imported, even if the files are edited
def describe_package_code() -> dict[str, str]:
    """Return the digest of this package's algorithms."""
    files = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in ("experiments", "zoo")]
    return {PACKAGE.name: hash_sources(files)}


def describe_task_code(env_id: str) -> dict[str, str]:
    """
    Return digests of the packages that register and define a task, and of the local ones that they import.

    An installed package that they import is identified by its version.

    :param env_id: A Gymnasium id; ``module:Env-v0`` imports the module first.
    """
    with gym.make(env_id) as env:
        modules = {type(env.unwrapped).__module__, env_id.rpartition(":")[0]} - {""}
    code = {name: hash_sources(_list_source_files(name)) for name in modules if _get_package_name(name) == PACKAGE.name}
    seen = {PACKAGE.name, *LIBRARIES, *sys.stdlib_module_names}
    roots = set(map(_get_package_name, modules))
    pending = roots - seen
    while pending:
        seen.add(name := pending.pop())
        if is_installed := _is_installed(name):
            # Also for a package that defines the task: the digest does not cover its compiled code or data
            code |= get_versions(name)
        if (name in roots or not is_installed) and (files := _list_source_files(name)):
            code[f"{name} source"] = hash_sources(files)
            pending |= {_get_package_name(imported) for file in files for imported in _list_imports(file)} - seen
    return code


def _get_package_name(module: str) -> str:
    return module.partition(".")[0]


def _find_locations(module: str) -> list[Path]:
    """Return a package's directories or a module's file; none if it is missing or was created in memory."""
    with suppress(ValueError):
        if spec := find_spec(module):
            return [Path(location) for location in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


def _is_installed(module: str) -> bool:
    # By directory name, because a virtual environment may use another's packages
    return any({"site-packages", "dist-packages"} & set(path.parts) for path in _find_locations(module))


def _list_source_files(module: str) -> list[Path]:
    return [file for path in _find_locations(module) for file in (path, *path.rglob("*.py")) if file.is_file()]


def _list_imports(file: Path) -> list[str]:
    """List the absolute imports of ``file``. ``from a import b`` gives ``a`` and ``a.b``, which may be a module."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # A compiled module, or an invalid file that nothing imports
        return []
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names
