"""Takes a second and 150 MB off an embedded Ray's start, and a second off its end. `ray.init` has no such switches."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_UNNEEDED = ("start_monitor", "start_api_server", "start_log_monitor")  # autoscaler, usage reporter, log collector
_PATIENCE_S = 5.0


@contextmanager
def lean_node() -> Iterator[None]:
    """Call `ray.init` in this block."""
    from unittest.mock import patch

    node_class = import_module("ray._private.node").Node
    start = node_class.start_ray_processes

    def start_and_watch(node: Any) -> None:
        start(node)
        deadline = time.monotonic() + _PATIENCE_S
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)  # Ray itself looks only once a second
        # It would also give each process a second to end by itself.
        node.kill_all_processes = lambda **_: node_class.kill_all_processes(node, check_alive=False, wait=True)

    left_out: dict[str, Any] = dict.fromkeys(_UNNEEDED, lambda *_, **__: None)
    with patch.multiple(node_class, start_ray_processes=start_and_watch, **left_out):
        yield
