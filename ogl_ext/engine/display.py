"""What a run prints: tables, warnings, and progress with the time left."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ogl_ext.engine.streams import Outlet

_SECONDS_BETWEEN_LINES = 15


class Advance(Protocol):
    def __call__(self, done: int, note: str | None = None) -> None:
        """Report that `done` units are finished. The last `note` given stays on show."""


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a file name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def report(text: str) -> None:
    """Write a line to standard error, if that takes it."""
    print(printable(text), file=Outlet(sys.stderr), flush=True)


class Display:
    """Bars on a terminal, plain lines anywhere else. Text is never read as markup."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        output: Any = Outlet(sys.stdout)
        self._console = Console(
            file=output, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def line(self, text: str, style: str | None = None) -> None:
        if not self._quiet:
            self._console.print(printable(text), style=style)

    def warn(self, text: str) -> None:
        if not self._quiet:
            report(f"Warning: {text}")

    def table(self, title: str, rows: Mapping[str, str]) -> None:
        self.line(title, style="bold")
        width = max(map(len, rows))
        for name, value in rows.items():
            self.line(f"  {name:<{width}}  " + value.replace("\n", "\n" + " " * (width + 4)))

    def columns(self, title: str, rows: Sequence[Sequence[str]]) -> None:
        self.line(title, style="bold")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.line("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip())

    @contextmanager
    def stages(self) -> Iterator[Callable[[str, int, int], None]]:
        """Gives a function of a label, the work done and its total. Each label gets a bar."""
        with ExitStack() as bar:
            shown: dict[tuple[str, int], Advance] = {}

            def progress(label: str, done: int, total: int) -> None:
                if (label, total) not in shown:
                    bar.close()
                    shown.clear()
                    shown[label, total] = bar.enter_context(self.progress(label, total))
                shown[label, total](done)

            yield progress

    @contextmanager
    def progress(self, title: str, total: int, start: int = 0) -> Iterator[Advance]:
        """Show the progress of `total` units of work, of which `start` were done earlier."""
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            disable=self._quiet or not self._console.is_terminal,
            refresh_per_second=2,
        )
        task = bar.add_task(title, total=total, completed=start, status="")
        began = printed = time.monotonic()
        shown_note = ""

        def advance(done: int, note: str | None = None) -> None:
            nonlocal printed, shown_note
            now = time.monotonic()
            shown_note = shown_note if note is None else f"  {note}"
            if done < total:
                left = (now - began) / max(done - start, 1) * (total - done)
                status = f"{format_duration(left)} left{shown_note}"
            else:
                status = f"took {format_duration(now - began)}{shown_note}"
            if not bar.disable:
                bar.update(task, completed=done, status=status)
            elif done == total or now - printed >= _SECONDS_BETWEEN_LINES:
                self.line(f"{title} {done}/{total}  {status}")
                printed = now

        if bar.disable:
            yield advance
        else:
            with bar:
                yield advance
