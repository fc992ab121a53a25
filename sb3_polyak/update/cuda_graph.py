"""Replays a function of persistent tensors as one CUDA graph, which avoids the cost of launching each small kernel."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch as th


class GraphRunner:
    """The first call for a key runs eagerly, which initializes the libraries. The second captures the graph."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._graph: th.cuda.CUDAGraph | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other tensors, so it must capture its own graph
        return type(self), ()

    def bind(self, function: Callable[[], None], key: Hashable) -> Callable[[], None]:
        """:param key: Must change whenever ``function`` would read other tensors or shapes"""
        return partial(self._run, function, key)

    def _run(self, function: Callable[[], None], key: Hashable) -> None:
        if key != self._key:
            self._key, self._graph = key, None
            function()
            return
        if self._graph is None:
            graph = th.cuda.CUDAGraph()
            with th.cuda.graph(graph, capture_error_mode="thread_local"):
                function()
            self._graph = graph
        self._graph.replay()
