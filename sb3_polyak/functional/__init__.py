"""Pure functions of numbers, arrays and tensors, with no dependency on models or environments."""
