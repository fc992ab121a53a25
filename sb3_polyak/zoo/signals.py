"""A job scheduler ends a job with SIGTERM. The zoo saves its model only on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handle_sigterm(handler: Any) -> Iterator[None]:
    """Install ``handler`` for SIGTERM inside the block, if this is the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Raise ``KeyboardInterrupt`` on the first SIGTERM, and ignore repeats, such as one that a shell forwards."""
    received = False

    def interrupt(*_: Any) -> None:
        nonlocal received
        if not received:
            received = True
            raise KeyboardInterrupt

    with handle_sigterm(interrupt):
        try:
            yield
        except (KeyboardInterrupt, EOFError, ConnectionError):  # SIGTERM also ends the workers of a SubprocVecEnv
            if not received:
                raise
