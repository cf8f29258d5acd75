"""Has worker processes compile kernels before they are needed.

The workers only fill the cache. Whatever becomes of them, a call gets the same kernels, and compiles those that it
does not find. Threads would not do: a quarter of a compile holds the GIL, and none can be stopped at exit.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

from . import worker

_MOST_WORKERS = 15  # each takes some tens of MB
_LONGEST_WAIT = 60.0  # in seconds, after which a worker is taken to hang
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; import {worker.__name__} as worker; worker.serve()"


def spare_cores() -> int:
    """This process's share of the cores that it may use, less one for the program itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's limit, which is "max" if there is none
        quota, period = map(int, _CPU_QUOTA.read_text(encoding="ascii").split())
        cores = min(cores, quota // period)
    with contextlib.suppress(ValueError, ZeroDivisionError):
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(cores - 1, 0)


def _start_process() -> subprocess.Popen[bytes]:
    paths = [*map(str, sys.path), str(Path(__file__).parents[3])]  # an editable install may not be on the path
    return subprocess.Popen(
        [sys.executable, "-S", "-c", _SCRIPT, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Without our own variables, `snugattn run` leaves this Python alone.
        env={name: value for name, value in os.environ.items() if "SNUGATTN_" not in name},
        start_new_session=True,  # Ctrl-C is for the program, which may catch it and go on
    )


class Workers:
    """A queue of kernels, and the processes that work through it. Each has a thread here, and ends once it is idle."""

    def __init__(self) -> None:
        self._forget()
        # In a frozen or embedding application, `sys.executable` would start that application again.
        self._stopped = hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.stop)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._queue: dict[object, bytes] = {}
        self._taken: dict[object, threading.Event] = {}  # each is set once its worker is done with that kernel
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads = 0

    def submit(self, key: object, message: bytes) -> None:
        """Queues a kernel, unless it has been queued before or no core is spare."""
        most = min(spare_cores(), _MOST_WORKERS)
        with self._lock:
            if self._stopped or not most or key in self._queue or key in self._taken:
                return
            self._queue[key] = message
            if self._threads < most:
                threading.Thread(target=self._feed, name="snugattn compiler", daemon=True).start()
                self._threads += 1

    def claim(self, key: object) -> None:
        """Takes a kernel that is needed now out of the queue, or waits for the worker that has begun it."""
        with self._lock:
            self._queue.pop(key, None)
            done = self._taken.get(key)
        if done is not None and not done.wait(_LONGEST_WAIT):
            self.stop()

    def stop(self) -> None:
        """Ends the workers for good. Triton renames each file into place, so they leave none half written."""
        with self._lock:
            self._stopped = True
            self._queue.clear()
            for process in self._processes:
                process.kill()
                process.wait()
            for done in self._taken.values():
                done.set()

    def _take(self) -> tuple[bytes, threading.Event] | None:
        with self._lock:
            if not self._queue:
                self._threads -= 1
                return None
            key = next(iter(self._queue))
            done = self._taken[key] = threading.Event()
            return self._queue.pop(key), done

    def _feed(self) -> None:
        try:
            with _start_process() as process:
                assert process.stdin is not None
                assert process.stdout is not None
                with self._lock:
                    self._processes.append(process)
                while job := self._take():
                    message, done = job
                    process.stdin.write(message)
                    process.stdin.flush()
                    if not process.stdout.read(1):
                        raise BrokenPipeError
                    done.set()
                process.kill()  # a forked child may hold the pipe open
        except OSError:  # it could not start, or it died, perhaps for lack of memory
            self.stop()
