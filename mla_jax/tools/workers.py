"""Runs tasks in other processes, so that an abort or a hang costs one task.

A kernel's launch error ends its process or spoils the device's context, and a deadlock never
returns. The calling process must leave the device alone, since a TPU takes one process at a time.
"""

import multiprocessing
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Failure(NamedTuple):
    """Stands for the result of a task that raised, aborted or hung."""

    reason: str


class Worker:
    """One process, started when it is needed, and replaced after any failure."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, task: Callable[[], T], timeout: float) -> T | Failure:
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs,), daemon=True)
            started.start()
            theirs.close()
            self._running = started, ours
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


def _serve(connection: Connection) -> None:
    # JAX would take most of a GPU's memory at once, and leave none for the other workers.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    while True:
        task = connection.recv()
        result: Any
        try:
            result = task()
        except Exception as error:
            result = Failure(f"{type(error).__name__}: {error}")
        connection.send(result)
