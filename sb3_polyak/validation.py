"""Constraints on argument values. Imports neither torch nor SB3, so that the optimizers do not depend on SB3."""

import math
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np


class ArgumentError(ValueError, TypeError):
    """An argument is unknown, of the wrong type or out of range."""


class Constraint(NamedTuple):
    """A predicate on values, with its description. ``a | b`` accepts the values that either accepts."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: Self) -> Self:
        description = f"{self.description}, or {other.description}"
        return type(self)(description, lambda value: self.accepts(value) or other.accepts(value))

    def check(self, name: str, value: Any) -> None:
        """Raise ``ArgumentError`` unless ``value`` is valid for the argument ``name``."""
        if not self.accepts(value):
            raise ArgumentError(f"`{name}` must be {self.description}, not {value!r}.{_format_hint(value, self)}")


def require_number(description: str, is_in_range: Callable[[Any], bool], number_type: type = Real) -> Constraint:
    """Accept the instances of ``number_type`` that satisfy ``is_in_range``, including NumPy scalars but not bools."""
    return Constraint(
        description, lambda value: isinstance(value, number_type) and not isinstance(value, bool) and is_in_range(value)
    )


def require_integer(minimum: int) -> Constraint:
    return require_number(f"an integer >= {minimum}", lambda value: value >= minimum, Integral)


def require_instance(description: str, *types: type) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, types))


def require_one_of(*names: str) -> Constraint:
    return Constraint(" or ".join(map(repr, names)), lambda value: isinstance(value, str) and value in names)


NONE = require_instance("None", type(None))
FLAG = require_instance("True or False", bool, np.bool_)
SCHEDULE = Constraint("a schedule", callable)
FINITE = require_number("a finite number", math.isfinite)
POSITIVE = require_number("a finite number > 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = require_number("a finite number >= 0", lambda value: 0 <= value < math.inf)
FRACTION = require_number("a number in [0, 1]", lambda value: 0 <= value <= 1)
BOUND = require_number("a number > 0", lambda value: value > 0)


def parse_number(value: Any, constraint: Constraint) -> Any:
    """Convert ``"1e-3"`` to a float or ``1e5`` to an int if that satisfies ``constraint``, else return ``value``."""
    if isinstance(value, (str, float)) and not constraint.accepts(value):
        with suppress(ValueError):
            number = float(value)
            if constraint.accepts(number):
                return number
            if number.is_integer() and constraint.accepts(int(number)):
                return int(number)
    return value


def _format_hint(value: Any, constraint: Constraint) -> str:
    """Return the correct notation for a number or None passed as a string, or an integer passed as a float."""
    if isinstance(value, str) and value in ("None", "none") and constraint.accepts(None):
        return " In YAML, write null."
    number = parse_number(value, constraint)
    if not constraint.accepts(number):
        return ""
    if float(number).is_integer():
        return f" Write {int(number)}."
    return f" Write {np.format_float_positional(number)}: YAML parses a number such as 1e-3 as a string."
