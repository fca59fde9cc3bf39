"""Turns Ctrl-C and SIGTERM into a request to stop at the next step, where a run can be saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and its checkpoint is written."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class StopRequest:
    """While entered, `signal_number` records the signal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Python delivers signals to the main thread only.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = previous = signal.signal(number, self._record)
                # A request within another takes over a signal that has not been acted on.
                if isinstance(outer := getattr(previous, "__self__", None), StopRequest):
                    self.signal_number = outer.signal_number
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record(self, number: int, _frame: FrameType | None) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
