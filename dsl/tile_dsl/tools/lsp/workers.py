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
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType

from tile_dsl.runtime.stack import call_with_room
from tile_dsl.tools.lsp.analysis import Analysis
from tile_dsl.tools.lsp.answers import Answer, Question
from tile_dsl.tools.lsp.failures import out_of_time

_GRACE = 2  # seconds in which a worker may say where it was stopped


class WorkerFailed(Exception):
    """It ended, or had to be ended, without a last answer."""


async def ask(question: Question, receive: Callable[[Answer], None]) -> None:
    """Cancelling this ends the worker."""
    context, loop = multiprocessing.get_context("fork"), asyncio.get_running_loop()
    reader, writer = context.Pipe(duplex=False)
    worker, is_ready = context.Process(target=_work, args=(question, reader, writer)), asyncio.Event()
    with writer:
        worker.start()
    loop.add_reader(reader, is_ready.set)
    started = loop.time()
    deadline = started + question.settings.time_limit + _GRACE
    try:
        while True:
            while not reader.poll():
                if loop.time() >= deadline:
                    raise WorkerFailed(out_of_time(deadline - started - _GRACE))
                is_ready.clear()
                timer = loop.call_at(deadline, is_ready.set)  # `wait_for` can lose a cancellation, before Python 3.12
                await is_ready.wait()
                timer.cancel()
            if (answer := reader.recv()) is None:
                return
            receive(answer)
            deadline = started + question.settings.build_limit + _GRACE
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


def _work(question: Question, servers_end: Connection, connection: Connection) -> None:
    log = os.fdopen(os.dup(2), "w")
    try:
        servers_end.close()
        with open(os.devnull, "w") as nowhere:  # the user's code may print
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)
        _limit(question.settings.build_limit, question.settings.memory_limit)

        def send(answer: Answer | None) -> None:
            signal.setitimer(signal.ITIMER_REAL, 0)  # the user's code has ended, and the server times the build
            connection.send(answer)

        def stop(number: int, frame: FrameType | None) -> None:
            """It raises nothing, which the user's code might catch."""
            try:
                analysis.give_up(frame)
                send(None)
            finally:
                os._exit(0)

        analysis = Analysis(question, send)
        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, question.settings.time_limit)
        call_with_room(analysis.run)
        send(None)
    except BrokenPipeError:  # the server has gone
        pass
    except BaseException:  # a fault of ours, for the editor's log
        traceback.print_exc(file=log)
        log.flush()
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
