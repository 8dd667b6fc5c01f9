"""Runs each candidate once in another process, before it runs in the user's.

A fault on a GPU poisons its context for good, and a kernel that never ends cannot be interrupted. The other process
imports torch once, and forks a runner; a runner that fails is replaced for the price of a new context.
"""

from __future__ import annotations

import atexit
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from tile_dsl.autotuner.candidates import Candidate, reason_for
from tile_dsl.autotuner.workers import Failure, ended_by, set_alarm
from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.stmt import While
from tile_dsl.ir.visit import contains
from tile_dsl.jit.pointers import taking_pointers
from tile_dsl.profiler.comparing import outcome_of
from tile_dsl.runtime import serial
from tile_dsl.runtime.executable import Executable
from tile_dsl.runtime.placement import torch_allows_tf32

_IDLE_SECONDS = 20  # after which it gives its GPU memory back
_PATIENCE_SECONDS = 120
_START = "import sys; sys.path[:] = sys.argv[3:]; from tile_dsl.autotuner.guard import serve; serve(*sys.argv[1:3])"


class _Unavailable(Exception):
    pass


class _Guard:
    def __init__(self, device: torch.device) -> None:
        self.device, self.owner = device, os.getpid()
        self._pipe, theirs = Pipe()
        paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
        command = [sys.executable, "-c", _START, str(theirs.fileno()), str(device), *paths]
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with theirs:
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **quiet)
        self._loaded: tuple[Any, ...] | None = None

    def _ask(self, seconds: float, *request: Any) -> Any:
        """None for success; else the runner's error as text, or its exit code."""
        self._pipe.send_bytes(serial.dumps(request))
        if not self._pipe.poll(min(seconds, 1e6) + _PATIENCE_SECONDS):
            raise _Unavailable("it does not answer")
        return self._pipe.recv()

    def load(self, arguments: tuple[Any, ...] | None) -> None:
        if arguments is not self._loaded:
            saved = io.BytesIO()
            torch.save(arguments, saved)
            if (answer := self._ask(0, "load", saved.getvalue(), torch_allows_tf32())) is not None:
                raise _Unavailable(answer)
            self._loaded = arguments

    def run(self, candidate: Candidate, seconds: float) -> Failure | None:
        assert candidate.kernel is not None
        self.load(candidate.arguments)
        compiler, target = candidate.needs[0].compiler, candidate.needs[0].target
        program = compiler.program, compiler.options, target
        answer = self._ask(
            seconds, "run", program, candidate.kernel._inputs, compiler.received, candidate.written, seconds
        )
        if answer is None:
            return None
        self._loaded = None
        if isinstance(answer, str):
            if answer.startswith(torch.OutOfMemoryError.__name__):  # the copies of the arguments may be to blame
                raise _Unavailable(answer)
            self._pipe.recv()  # its exit code
            return Failure("faulted", answer)
        return ended_by(answer, seconds, "Running it")

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._pipe.close()


_guard: _Guard | None = None
_lock = threading.RLock()


def is_needed(candidate: Candidate, device: torch.device) -> bool:
    """On the host a fault is an ordinary error, and only a `while` or outside code can do worse."""
    if candidate.kernel is None or not candidate.needs:
        return False
    program = candidate.kernel.program
    if any(view.is_absolute for view in program.views):  # its addresses mean nothing in another process
        return False
    return device.type == "cuda" or contains(program.launches, While, ExternalCall)


def start(device: torch.device) -> _Guard:
    """It takes seconds to get ready, which is best spent while the candidates compile."""
    global _guard
    with _lock:
        if _guard is not None and (_guard.owner, _guard.device, _guard.process.poll()) != (os.getpid(), device, None):
            _stop()
        _guard = _guard or _Guard(device)
        return _guard


@atexit.register
def _stop() -> None:
    global _guard
    if _guard is not None and _guard.owner == os.getpid():
        _guard.stop()
    _guard = None


def run_apart(
    candidates: Sequence[Candidate], device: torch.device, seconds: float
) -> Iterator[tuple[Candidate, Failure | None]]:
    """It ends early, with a warning, where no second process can use the device."""
    with _lock:
        try:
            try:
                start(device).load(candidates[0].arguments)
            except (EOFError, OSError):  # it had just been idle for too long
                _stop()
            guard = start(device)
            for candidate in candidates:
                yield candidate, guard.run(candidate, seconds)
            guard.load(None)
        except (_Unavailable, EOFError, OSError, RecursionError, pickle.PicklingError) as error:
            _stop()
            message = f"Candidates cannot be tried in another process ({reason_for(error)}), so a fault ends this one."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except BaseException:
            _stop()
            raise


def serve(descriptor: str, device: str) -> None:
    pipe = Connection(int(descriptor))
    while True:
        runner = os.fork()
        if not runner:
            _answer(pipe, torch.device(device))
        exit_code = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
        if exit_code == 0:
            os._exit(0)
        pipe.send(exit_code)


def _answer(pipe: Connection, device: torch.device) -> None:
    arguments: Any = None
    with suppress(Exception):  # it fails again on the first request, which reports it
        torch.zeros(1, device=device)
    try:
        while pipe.poll(_IDLE_SECONDS if arguments is None else None):
            kind, *request = pipe.recv()
            if kind == "load":
                arguments = torch.load(io.BytesIO(request[0]), weights_only=False)
                torch.backends.cuda.matmul.fp32_precision = "tf32" if request[1] else "ieee"
                torch.cuda.empty_cache()
            else:
                program, inputs, builds, written, seconds = request
                executable = Executable(*program)
                executable._compiler.received.update(builds)
                set_alarm(seconds)
                outcome_of(taking_pointers(executable.launch, inputs), arguments, written)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                set_alarm(0)
            pipe.send(None)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        pipe.send(reason_for(error).partition("\n")[0])
        os._exit(1)
    os._exit(0)
