"""Limits small networks to one thread, because the overhead of parallelizing their matrix products exceeds the gain."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

MAX_SINGLE_THREAD_WEIGHTS = 100_000
# BLAS itself uses one thread for a matrix product with fewer multiplications
MAX_SINGLE_THREAD_PRODUCT = 2**18

# Thread limits are process-wide: two models must not restore each other's
_lock = threading.RLock()
_get_controller = cache(ThreadpoolController)


@contextmanager
def limit_threads(n_weights: int) -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread inside the block, if ``n_weights <= MAX_SINGLE_THREAD_WEIGHTS``."""
    if n_weights > MAX_SINGLE_THREAD_WEIGHTS:
        yield
        return
    with _lock, _get_controller().limit(limits=1):
        yield
