"""One bash for all commands of a page, so that they share variables and jobs, as a reader's do."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

TIME_LIMIT_S = 600


@contextlib.contextmanager
def shell(folder: Path, environment: dict[str, str]) -> Iterator[Callable[[str], tuple[int, str]]]:
    """Gives a function that runs a command, and returns its exit status and all that it printed."""
    with subprocess.Popen(
        ["bash"],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as bash:

        def run(command: str) -> tuple[int, str]:
            assert bash.stdin and bash.stdout
            end = uuid.uuid4().hex
            bash.stdin.write(f"eval {shlex.quote(command)} </dev/null; echo {end}$?\n")
            bash.stdin.flush()
            output = ""
            for line in bash.stdout:
                text, ended, status = line.partition(end)
                output += text
                if ended:
                    return int(status), output
            raise RuntimeError(f"the shell exited or ran out of time:\n$ {command}\n{output}")

        def kill() -> None:
            os.killpg(bash.pid, signal.SIGKILL)

        timer = threading.Timer(TIME_LIMIT_S, kill)
        timer.start()
        try:
            yield run
        finally:
            timer.cancel()
            kill()
