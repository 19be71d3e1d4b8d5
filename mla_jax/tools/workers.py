"""Runs tasks in other processes, so that an abort or a hang costs one task.

A kernel's launch error ends its process or spoils the device's context, and a deadlock never
returns. The calling process must leave the device alone, since a TPU takes one process at a time.
Compilers need a process too: they read their settings once, and keep what they compiled.
"""

import functools
import multiprocessing
import os
import queue
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, ParamSpec, TypeVar

import jax

T = TypeVar("T")
P = ParamSpec("P")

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


class Failure(NamedTuple):
    """Stands for the result of a task that raised, aborted or hung."""

    reason: str
    traceback: str = ""


class Worker:
    """One process, started when it is needed, and replaced after any failure."""

    def __init__(self, *, hides_devices: bool = False) -> None:
        self._hides_devices = hides_devices
        self._running: tuple[BaseProcess, Connection] | None = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        process: BaseProcess
        if self._hides_devices:
            # Compilations are many and short, so each forks from a server that has imported us.
            server = multiprocessing.get_context("forkserver")
            server.set_forkserver_preload(["mla_jax"])
            process = server.Process(target=_serve_without_devices, args=(theirs,), daemon=True)
        else:
            spawner = multiprocessing.get_context("spawn")
            process = spawner.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def run(self, task: Callable[[], T], timeout: float | None) -> T | Failure:
        self._running = self._running or self._start()
        process, connection = self._running
        try:
            connection.send(task)
            if connection.poll(timeout):
                result = connection.recv()
            else:
                result = Failure(f"no result within {timeout:g} s")
        except (EOFError, ConnectionError):
            process.join()
            result = Failure(f"the process ended with code {process.exitcode}")
        if isinstance(result, Failure):
            self.stop()
        return result

    def stop(self) -> None:
        if self._running is not None:
            process, _ = self._running
            self._running = None
            process.kill()
            process.join()


def run_all(tasks: Sequence[Callable[[], T]], jobs: int, timeout: float) -> Iterator[T | Failure]:
    """Yields each task's result, in order. `timeout` is in seconds, for one task."""
    workers = [Worker() for _ in range(jobs)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(task: Callable[[], T]) -> T | Failure:
        worker = idle.get()
        try:
            return worker.run(task, timeout)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(run, tasks)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()


def in_child(function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Makes the call in a new process that sees no device. A failure raises `RuntimeError`."""
    worker = Worker(hides_devices=True)
    try:
        result = worker.run(functools.partial(function, *arguments, **options), timeout=None)
    finally:
        worker.stop()
    if isinstance(result, Failure):
        raise RuntimeError(result.traceback or result.reason)
    return result


def _serve_without_devices(connection: Connection) -> None:
    os.environ.update(NO_DEVICES)
    jax.config.update("jax_platforms", "cpu")
    _serve(connection)


def _serve(connection: Connection) -> None:
    # JAX would take most of a GPU's memory at once, and leave none for the other workers.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    while True:
        task = connection.recv()
        try:
            result = task()
        except Exception as error:
            result = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
        connection.send(result)
