"""A YAML loader for configs."""

import re
from collections.abc import Hashable
from typing import Any

import yaml


def is_ambiguous(key: str, text: str) -> bool:
    """Return True for a budget such as 100.000, which means 100,000 in many locales but parses as 100."""
    return key == "n_timesteps" and re.fullmatch(r"\d{1,3}\.000", text) is not None


class ConfigLoader(yaml.SafeLoader):
    """The safe loader, except that ``1e-3`` is a number and that a key may not appear twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # At this stage `<<` is not merged yet, so a key that overrides a merged one is no duplicate.
        node = super().compose_mapping_node(anchor)
        lines: dict[Hashable, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            line = key.start_mark.line + 1
            if key.value in lines:
                raise yaml.YAMLError(f"`{key.value}` is given twice, on lines {lines[key.value]} and {line}. Keep one.")
            lines[key.value] = line
            if is_ambiguous(key.value, str(value.value)):
                meant = value.value.replace(".", "_")
                raise yaml.YAMLError(f"`n_timesteps: {value.value}` on line {line} is ambiguous. Write {meant}.")
        return node


# YAML 1.1, which PyYAML follows, requires both a dot and a signed exponent
ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
