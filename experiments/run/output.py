"""Output that cannot stop a run."""

import contextlib
import os
from typing import IO, Any


class LossyStream:
    """Wraps a text stream, and never raises.

    It escapes characters that the encoding lacks. After a closed pipe, a lost terminal or a full disk, it drops output.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:  # the text is still buffered, and would fail again when Python exits
            with contextlib.suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Do nothing, as `write` has flushed."""
