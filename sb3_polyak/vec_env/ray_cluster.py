"""Join a Ray cluster, or start one that uses only the loopback interface."""

import logging
import os
import signal
import threading
from unittest.mock import patch

import ray

# The trials of a study build their environments in several threads.
_lock = threading.Lock()
_connected_address: str | None = None


def connect(address: str | None) -> None:
    """
    Connect this process to Ray, unless it is connected already. The connection lasts until the process ends.

    :param address: As for ``ray.init``. If None, that in ``RAY_ADDRESS``, or else a new local Ray.
    """
    global _connected_address
    with _lock:
        if ray.is_initialized():
            current_address = ray.get_runtime_context().gcs_address
            if address not in (None, "auto", _connected_address, current_address):
                raise ValueError(
                    f"Cannot join {address}: this process already uses the Ray at {current_address}. "
                    "Omit `address`, or first call ray.shutdown()."
                )
            return
        address, handler = address or os.environ.get("RAY_ADDRESS") or "local", signal.getsignal(signal.SIGTERM)
        if address == "local":
            _start_local()
        else:
            ray.init(address)
        _connected_address = address
        # Ray replaces the user's SIGTERM handler, which may be needed to save the model
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _start_local() -> None:
    # Despite its name, the second keeps Ray on loopback on Linux too.
    daemon_variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, daemon_variables),
        # This process read that variable when it imported Ray.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With no dashboard this server only gathers usage statistics. Even when they are off it asks the clouds'
        # metadata servers where it is, and no option stops that. Ray takes this answer for "not running".
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
