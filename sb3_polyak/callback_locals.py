"""The ``locals`` of callbacks. PPO's include tensors that training never reads, and that cost more than a step."""

from collections import UserDict
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback


class Lazy(partial):
    """A call that gives the value of an entry of :class:`CallbackLocals`."""


class CallbackLocals(UserDict):
    """A mapping that evaluates a ``Lazy`` entry when it is first read. SB3 shares it among all callbacks of a run."""

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if isinstance(value, Lazy):
            value = self.data[name] = value()
        return value

    def update(self, other: Any = (), /, **entries: Any) -> None:  # type: ignore[override]
        # `BaseCallback.update_locals` updates this mapping with itself, which must not read every entry
        if other is not self:
            self.data.update(other, **entries)


def update_locals(callback: BaseCallback, entries: dict[str, Any]) -> None:
    """Call ``callback.update_locals`` with ``entries``, which may be ``Lazy``."""
    # A subclass's `learn` may have started the callback with a plain dict, whose `update` reads every entry
    shared: Any = callback.locals if type(callback.locals) is CallbackLocals else CallbackLocals()
    shared.data.update(entries)
    callback.update_locals(shared)
