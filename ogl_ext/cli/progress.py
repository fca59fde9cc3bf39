"""Progress bars for a tool that goes through several stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ogl_ext.data.workers import Progress
from ogl_ext.engine.display import Advance, Display


@contextmanager
def stages(display: Display) -> Iterator[Progress]:
    """Each new label ends the bar before it."""
    with ExitStack() as bar:
        shown: dict[tuple[str, int], Advance] = {}

        def progress(label: str, done: int, total: int) -> None:
            if (label, total) not in shown:
                bar.close()
                shown.clear()
                shown[label, total] = bar.enter_context(display.progress(label, total))
            shown[label, total](done)

        yield progress
