"""Runs a compiler in a process of its own.

Compilers read their settings once, keep what they compiled, and end the process on some errors.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# With these, libtpu compiles for any chip, and does not ask a cloud metadata server for one.
NO_DEVICES = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "XLA_FLAGS": "",
}


def in_child(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mla_jax"])
    with ProcessPoolExecutor(1, context, initializer=_hide_devices) as pool:
        return pool.submit(function, *arguments, **options).result()


def _hide_devices() -> None:
    import jax

    os.environ.update(NO_DEVICES)
    jax.config.update("jax_platforms", "cpu")
