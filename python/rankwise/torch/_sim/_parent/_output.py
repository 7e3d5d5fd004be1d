"""Brings a rank's output to the parent's streams, where the rank cannot write to them itself."""

import codecs
import os
import select
import sys
import threading
from typing import TextIO

_PROMPT_S = 0.2  # A line that stays unfinished for so long, such as a prompt, is shown as it is.
_lock = threading.Lock()


class Output:
    """One standard stream of one process. Make it before the fork."""

    def __init__(self, name: str, label: str) -> None:
        """`name` is "stdout" or "stderr", and `label` begins each line."""
        self._name = name
        self._label = label
        self._target: TextIO = getattr(sys, name)
        self._pipe = os.pipe() if label or not _has_descriptor(self._target) else None
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._ending = False
        self._target.flush()  # Or each child would write what is buffered.

    def use_in_child(self) -> None:
        descriptor = 1 if self._name == "stdout" else 2
        os.dup2(self._pipe[1] if self._pipe else self._target.fileno(), descriptor)
        # Whole lines are written at once, so that those of two ranks do not mix.
        stream = open(  # noqa: SIM115
            descriptor,
            "w",
            buffering=1,
            encoding="utf-8" if self._pipe else self._target.encoding,
            errors="backslashreplace",
            closefd=False,
        )
        setattr(sys, self._name, stream)

    def close_in_child(self) -> None:
        for descriptor in self._pipe or ():
            os.close(descriptor)

    def start(self) -> None:
        if self._pipe:
            os.close(self._pipe[1])
            self._thread.start()

    def finish(self) -> None:
        """The process has ended. One that it has started may still hold the pipe."""
        self._ending = True
        if self._thread.is_alive():
            self._thread.join()

    def _forward(self) -> None:
        assert self._pipe is not None
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        poller, held, label = select.poll(), "", self._label
        poller.register(self._pipe[0], select.POLLIN)
        with open(self._pipe[0], "rb", buffering=0) as pipe:
            while True:
                ending = self._ending
                data = pipe.read(65536) if poller.poll(_PROMPT_S * 1000) else None
                text = held + decoder.decode(data or b"")
                shown = text[: text.rfind("\n") + 1] if data else text
                held = text[len(shown) :]
                if shown:
                    lines = shown[:-1].replace("\n", "\n" + self._label) + shown[-1]
                    with _lock:
                        self._target.write(label + lines)
                        self._target.flush()
                    label = self._label if shown.endswith("\n") else ""
                if data == b"" or (ending and data is None):
                    return


def _has_descriptor(stream: TextIO) -> bool:
    """A notebook's stream, and that of pytest's capsys, are objects of the parent alone."""
    try:
        stream.fileno()
    except (AttributeError, OSError):
        return False
    return hasattr(stream, "buffer")
