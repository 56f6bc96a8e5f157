"""An event loop on a thread of its own, and waiting for it from another."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from scaffold_cpu.engine import wait_in_slices

# A handler that blocks the loop must not keep the process from exiting.
_STOP_SECONDS = 2.0


def run_loop(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        # asyncio lets these two out of the loop when a controller raises them. The request has
        # them as its error already, and the others must carry on.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
            break
    loop.run_until_complete(_cancel_other_tasks())
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def stop_loop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    # A forked child has no such thread, and must not write to the parent's loop.
    if thread.is_alive():
        call_soon(loop, loop.stop)
        if thread is not threading.current_thread():
            thread.join(_STOP_SECONDS)


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: Any) -> None:
    # A closed loop has nothing left to abort or stop.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


def wait_for(future: "Future[Any]", timeout: float | None) -> None:
    wait_in_slices(lambda seconds: wait([future], seconds).done, timeout)
