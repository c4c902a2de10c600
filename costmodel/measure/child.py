"""The parent's side of the timing process."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from typing import Any

from costmodel.hardware.host import host_hardware
from costmodel.measure import worker
from costmodel.measure.results import RUN_TIMEOUT

_MOST_KERNELS = 500
"""Libraries cannot safely be unloaded, so the process is replaced now and then."""


class Child:
    """Starts on demand, and again after any failure, since a bad kernel may have damaged its memory."""

    def __init__(self) -> None:
        self._process: Any = None
        self._served = 0

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None and self._served < _MOST_KERNELS:
            return
        self.stop()
        threads = {"OMP_NUM_THREADS": str(host_hardware().cores), "OMP_PROC_BIND": "spread", "OMP_PLACES": "cores"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=threads | dict(os.environ) | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is for the parent, or it would be recorded as the kernel's crash
        )

    def ask(self, job: dict[str, Any], patience: float) -> dict[str, Any]:
        """The reply to a job: the `seconds` a call, or an `error` with its `message`."""
        self.start()
        process, line, answered = self._process, b"", True
        self._served += "calls" not in job
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(job).encode() + b"\n")
                process.stdin.flush()
                answered = bool(select.select([process.stdout], [], [], patience)[0])
                line = process.stdout.readline() if answered else b""
            if answered and not line:
                process.wait(patience)
        finally:
            if not line.startswith(b'{"seconds"'):
                self.stop()
        if line.endswith(b"\n"):
            return json.loads(line)
        if not answered or process.returncode == -signal.SIGALRM:
            return {"error": RUN_TIMEOUT, "message": f"the kernel ran for over {job['timeout']:g} s"}
        code = process.returncode
        reason = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return {"error": worker.RUN_ERROR, "message": f"the kernel crashed ({reason})"}

    def stop(self) -> None:
        process, self._process, self._served = self._process, None, 0
        if process is not None:
            process.kill()
            process.wait()
            process.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
