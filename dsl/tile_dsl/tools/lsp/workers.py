"""A process for each question, with limits on its time and memory.

It is forked from the server, which has imported the compiler but never runs the user's code. So it starts at once,
and nothing of one edit is left for the next.
"""

from __future__ import annotations

import asyncio
import math
import multiprocessing
import os
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType

from tile_dsl.runtime.stack import call_with_room
from tile_dsl.tools.lsp.analysis import Analysis
from tile_dsl.tools.lsp.answers import Answer, Question

_GRACE = 2  # seconds in which a worker may say where it was stopped


class WorkerFailed(Exception):
    """It ended, or had to be ended, without a last answer."""


async def ask(question: Question, receive: Callable[[Answer], None]) -> None:
    """Cancelling this ends the worker."""
    context, loop = multiprocessing.get_context("fork"), asyncio.get_running_loop()
    reader, writer = context.Pipe(duplex=False)
    worker, is_ready = context.Process(target=_work, args=(question, writer)), asyncio.Event()
    with writer:
        worker.start()
    loop.add_reader(reader, is_ready.set)
    deadline = loop.time() + question.settings.time_limit + _GRACE
    try:
        while True:
            while not reader.poll():
                is_ready.clear()
                await asyncio.wait_for(is_ready.wait(), deadline - loop.time())
            if (answer := reader.recv()) is None:
                return
            receive(answer)
    except asyncio.TimeoutError:
        seconds = question.settings.time_limit
        raise WorkerFailed(
            f"This was stopped after {seconds:g} s.\nRemedy: Build less, or raise `timeLimit`."
        ) from None
    except (EOFError, OSError):
        worker.join(_GRACE)
        code = worker.exitcode or 0
        how = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        raise WorkerFailed(f"The process that evaluates this kernel {how}. The next edit tries again.") from None
    finally:
        loop.remove_reader(reader)
        reader.close()
        worker.kill()
        worker.join()


def _work(question: Question, connection: Connection) -> None:
    try:
        with open(os.devnull, "w") as nowhere:  # the user's code may print
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)
        _limit(question.settings.time_limit, question.settings.memory_limit)

        def send(answer: Answer | None) -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            connection.send(answer)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])

        def stop(number: int, frame: FrameType | None) -> None:
            """It raises nothing, which the user's code might catch."""
            analysis.give_up(frame)
            send(None)
            os._exit(0)

        analysis = Analysis(question, send)
        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, question.settings.time_limit)
        call_with_room(analysis.run)
        send(None)
    finally:
        os._exit(1)  # with none of the server's handlers for its own exit


def _limit(seconds: float, mebibytes: float) -> None:
    """The limit on processor time ends a worker that outlives its server."""
    data = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_DATA: data + int(mebibytes * 2**20),
        resource.RLIMIT_CPU: math.ceil(seconds + _GRACE) * (os.cpu_count() or 1),
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
