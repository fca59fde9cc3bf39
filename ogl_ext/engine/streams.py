"""Standard output and error that may be closed or full, which must not end a run."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


class Outlet:
    """Stands in for `stream`, and gives each failure to write to `on_failure`.

    Characters that the stream's encoding lacks are escaped.
    """

    def __init__(
        self, stream: TextIO | None, on_failure: Callable[[OSError], object] = lambda _: None
    ) -> None:
        # Python has no stream for a descriptor that was closed when it started.
        absent = stream is None or getattr(stream, "closed", False)
        self._stream: Any = io.StringIO() if absent else stream
        self._on_failure = on_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._guarded():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError, AttributeError):
                _discard_buffer(self._stream)
            self._on_failure(error)


def _discard_buffer(stream: TextIO) -> None:
    """Python would try to write it again at exit, and then end with the status 120."""
    descriptor = stream.fileno()
    with open(os.dup(descriptor), "wb") as kept, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), descriptor)
        try:
            stream.flush()
        finally:
            os.dup2(kept.fileno(), descriptor)
