"""
Code that runs in the workers of an ``AsyncVectorEnv``.

Each worker imports this module, so it must not import torch, SB3 or :mod:`sb3_polyak.vec_env`.
"""

from gymnasium import Wrapper


def mark_wrapper_classes(class_names: list[tuple[str, str]], attribute: str, base: type[Wrapper] = Wrapper) -> None:
    """
    Set ``attribute`` to True on each subclass of ``base`` that ``class_names`` lists.

    :param class_names: Pairs of ``__module__`` and ``__qualname__``. Passing the classes would import their modules,
        and pickle rejects a class that is local or that the zoo has replaced in its module.
    """
    if (base.__module__, base.__qualname__) in class_names:
        setattr(base, attribute, True)
    for subclass in base.__subclasses__():
        mark_wrapper_classes(class_names, attribute, subclass)
