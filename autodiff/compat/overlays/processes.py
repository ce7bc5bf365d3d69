"""`torch.multiprocessing` is the standard library's. A tensor that is sent to another process is copied."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
from collections.abc import Callable
from typing import Any

from autodiff.compat.overlays.inert import always, nothing
from autodiff.compat.unsupported import refuse

__all__ = ["get_sharing_strategy", "set_sharing_strategy", "spawn", *multiprocessing.__all__]

get_sharing_strategy, set_sharing_strategy = always("file_descriptor"), nothing


def __getattr__(name: str) -> Any:
    return getattr(multiprocessing, name)


def spawn(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Run `fn(index, *args)` in each of `nprocs` processes. If one fails, the others are stopped."""
    if not join:
        refuse("torch.multiprocessing.spawn(join=False)", "start each multiprocessing.Process yourself")
    context: Any = multiprocessing.get_context(start_method)
    processes = [context.Process(target=fn, args=(index, *args), daemon=daemon) for index in range(nprocs)]
    running = {}
    try:
        for process in processes:
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(multiprocessing.connection.wait(running)[0])
            process.join()
            if process.exitcode:
                index = processes.index(process)
                raise multiprocessing.ProcessError(f"process {index} ended with status {process.exitcode}")
    finally:
        for process in running.values():
            process.terminate()
            process.join()
