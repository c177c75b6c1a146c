"""A child process with a log and deadlines, none of whose descendants outlive this process."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# The background shell holds our pipe and kills the process group when it closes, even if we die of SIGKILL.
_WITH_LIFELINE = ["sh", "-c", 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-', "sh"]
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): .*")
_TAIL_LINES = 50
_GRACE_SECONDS = 5


class ChildError(RuntimeError):
    """The message is one line. `tail` is the end of the child's log."""

    def __init__(self, message: str, tail: str) -> None:
        super().__init__(message)
        self.tail = tail


class Child:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, pass_fds: Sequence[int] = ()
    ) -> None:
        self.log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*_WITH_LIFELINE, *command],
                env={**environment, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                start_new_session=True,
            )

    def exited(self) -> bool:
        return self._process.poll() is not None

    def wait_until(self, done: Callable[[], bool], deadline: float, doing: str) -> None:
        """Poll `done`. Raises ChildError if the child exits first, or `time.monotonic()` passes the deadline."""
        while not done():
            if self.exited():
                raise self.fail(f"exited with status {self._process.returncode} while {doing}")
            if time.monotonic() > deadline:
                raise self.fail(f"timed out while {doing}")
            time.sleep(0.05)

    def fail(self, what: str) -> ChildError:
        """Stop the child, and describe the failure."""
        lines = self.log.read_text(errors="replace").splitlines()
        self.close()
        # vLLM logs the cause at level ERROR in its engine core, then raises a generic exception in the front end.
        logged = [line for line in lines if "ERROR" in line]
        causes = _EXCEPTION.findall("\n".join(logged)) or _EXCEPTION.findall("\n".join(lines[-_TAIL_LINES:]))
        cause = f": {causes[-1]}" if causes else ""
        return ChildError(f"{what}{cause} (log: {self.log})", "\n".join(lines[-_TAIL_LINES:]))

    def close(self) -> None:
        lifeline = self._process.stdin
        if lifeline is None or lifeline.closed:
            return
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        lifeline.close()
