import math

import pytest

from sb3_polyak.parsing.key_values import read_value


@pytest.mark.parametrize(
    "text, value",
    [
        ("1e-3", 0.001),
        ("100_000", 100_000),
        ("'5'", "5"),
        ("max", "max"),
        ("10**3", 1000),
        ("'a^b'", "a^b"),
        ("my.Wrapper", "my.Wrapper"),
        ("false", False),
        ("True", True),
        ("None", None),
        ("null", None),
        ("inf", math.inf),
        ("dict(a=(1, 2), b=maths.pi)", {"a": (1, 2), "b": math.pi}),
        ("{a: [1e-3, b]}", {"a": [0.001, "b"]}),
    ],
)
def test_value_is_python_or_else_yaml(text, value):
    assert read_value("key", text, {"maths": math}) == value
