"""Policy gradient with no learning rate, for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_polyak.errors import NoSignalWarning

if TYPE_CHECKING:
    from sb3_polyak.policy_gradient import PolicyGradient
    from sb3_polyak.twin_polyak_pg import TwinPolyakPG

__all__ = ["NoSignalWarning", "PolicyGradient", "TwinPolyakPG"]
__version__ = "0.11.0"

# Imported on first use, so that `sb3-polyak --help` need not wait for torch
_MODULES = {"PolicyGradient": "policy_gradient", "TwinPolyakPG": "twin_polyak_pg"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
