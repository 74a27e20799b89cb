"""A pool of worker processes, each bound to one device, that survives the death of any of them."""

import collections
import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

import cloudpickle
import torch

from .. import catalog, runs
from ..data import Dataset
from ..training import devices
from ..training.trainer import DivergenceError
from .downloads import PlaceholderCache
from .jobs import Job

EXIT_TIMEOUT_SECONDS = 20  # for a worker to release its resources, and after Ctrl-C to save its checkpoint

type JobFunction[T] = Callable[[Job, Dataset, torch.device], T]


@dataclass(frozen=True)
class JobError:
    """Why a job returned no value.

    Attributes:
        reason: The exception's type and message, or how the process ended.
        may_be_out_of_memory: Whether the job may succeed with fewer workers on its device.
    """

    reason: str
    may_be_out_of_memory: bool


class Worker:
    """One process that runs one job at a time on `device`, and keeps the last job's data set loaded."""

    def __init__(self, device: str, cache: runs.DatasetCache) -> None:
        self.device = device
        self.cache = cache
        self.dataset_key: Hashable = None
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_jobs, args=(child_connection, device, cache.data_dir))
        self.process.start()
        child_connection.close()

    def submit_job(self, function: JobFunction[object], job: Job) -> None:
        """Start `function(job, dataset, device)`.

        A table travels through the pipe, so it is parsed once and no copy of it is written to disk. Images do not:
        the worker maps the cache file that the launcher decoded them into.
        """
        dataset_key = (self.cache.build_request(job.run), job.config["data_id"])
        must_load = dataset_key != self.dataset_key
        dataset = self.cache.load(job.run) if must_load else None
        if dataset is not None and dataset.has_images:
            dataset = None
        self.dataset_key = dataset_key
        # cloudpickle also carries a method that is defined in a function or in a notebook.
        message = cloudpickle.dumps((function, job, must_load, dataset))
        with contextlib.suppress(ConnectionError):  # receive_result reports a dead process
            self.connection.send_bytes(message)

    def receive_result(self) -> object:
        """Return the submitted function's value, or a `JobError`."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
        exit_code = self.process.exitcode or 0
        cause = f"signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"status {exit_code}"
        return JobError(f"the worker process ended with {cause}", may_be_out_of_memory=True)

    def stop(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> None:
        """End the process, after waiting up to `timeout` seconds for it to exit."""
        self.connection.close()
        self.process.join(timeout)
        self.process.kill()
        self.process.join()


class WorkerPool:
    """Worker processes that start on first use, and end when the `with` block does.

    Args:
        cache: Loads the jobs' data sets.
    """

    def __init__(self, cache: runs.DatasetCache) -> None:
        self.cache = cache
        self.workers: list[Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.stop_workers(EXIT_TIMEOUT_SECONDS if error_type in (None, KeyboardInterrupt) else 0)

    def stop_workers(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> None:
        """End every process, after waiting up to `timeout` seconds in all for them to exit."""
        deadline = time.monotonic() + timeout
        for worker in self.workers:
            worker.connection.close()  # so that they exit concurrently
        while self.workers:
            self.workers.pop().stop(max(deadline - time.monotonic(), 0))

    def map_jobs[T](
        self, function: JobFunction[T], jobs: Sequence[Job], worker_devices: Sequence[str]
    ) -> Iterator[tuple[Job, T | JobError]]:
        """Call `function(job, dataset, device)` for each job, and yield the jobs with their results as they end.

        Args:
            function: Runs in a worker process.
            jobs: Started in this order.
            worker_devices: One device name for each concurrent worker.
        """
        self._resize(worker_devices)
        queue = collections.deque(jobs)
        idle = collections.deque(self.workers)
        running: dict[Connection, tuple[Worker, Job]] = {}
        while queue or running:
            while queue and idle:
                worker = idle.popleft()
                job = queue.popleft()
                worker.submit_job(function, job)
                running[worker.connection] = (worker, job)
            for connection in multiprocessing.connection.wait(running):
                worker, job = running.pop(connection)  # type: ignore[call-overload]
                result = worker.receive_result()
                if isinstance(result, JobError) and (worker.device != "cpu" or not worker.process.is_alive()):
                    self._remove(worker)  # a CUDA error invalidates the context for every later job
                    if queue:
                        idle.append(self._add(worker.device))
                else:
                    idle.append(worker)
                yield job, result  # type: ignore[misc]

    def _resize(self, worker_devices: Sequence[str]) -> None:
        missing = list(worker_devices)
        for worker in list(self.workers):
            if worker.device in missing:
                missing.remove(worker.device)
            else:
                self._remove(worker)
        for device in missing:
            self._add(device)

    def _add(self, device: str) -> Worker:
        self.workers.append(Worker(device, self.cache))
        return self.workers[-1]

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.stop()


def _serve_jobs(connection: Connection, device_name: str, data_directory: Path) -> None:
    """The main function of a worker process."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # so that a result does not depend on the number of cores
    logging.getLogger("refimpl").setLevel(logging.ERROR)  # the launcher has logged the data's warnings
    logging.getLogger(devices.__name__).setLevel(logging.WARNING)
    device = torch.device(device_name)
    dataset = None
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            message = connection.recv_bytes()
            try:
                function, job, must_load, sent_dataset = pickle.loads(message)
                if must_load:
                    dataset = sent_dataset
                if dataset is None:
                    dataset = PlaceholderCache(runs.DatasetCache(data_directory)).load(job.run)
                catalog.METHODS[job.run.method] = job.entry  # the launcher may have registered it at run time
                result = function(job, dataset, device)
            except Exception as error:
                result = JobError(f"{type(error).__name__}: {error}", _may_be_out_of_memory(error, device))
            if device.type == "cuda" and not isinstance(result, JobError):
                gc.collect()
                torch.cuda.empty_cache()  # for the other workers on this GPU
            connection.send(result)


def _may_be_out_of_memory(error: Exception, device: torch.device) -> bool:
    """cuDNN, cuBLAS and the CUDA driver each report exhausted memory as a `RuntimeError` with a text of its own."""
    if device.type == "cuda" and isinstance(error, RuntimeError):
        return not isinstance(error, DivergenceError)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _exit_with_parent() -> None:
    """End this process when the launcher ends, even by SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
