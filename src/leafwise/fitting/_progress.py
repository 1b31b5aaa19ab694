"""A progress bar that appears only once the work has proved long."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

DELAY = 1.5
"""Seconds before the bar appears. Shorter work is over before it could be read."""


def _is_watched() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(show: bool | None, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished fits. Without a total the bar shows time alone."""
    if not (_is_watched() if show is None else show):
        yield lambda count: None
        return
    from rich import console, progress

    columns = [progress.TextColumn("Fitting"), progress.BarColumn(), progress.TimeElapsedColumn()]
    if total is not None:
        rate = progress.TextColumn("{task.fields[rate]:,.0f} fits/s")
        left = progress.TimeRemainingColumn(), progress.TextColumn("left")
        columns[2:] = progress.MofNCompleteColumn(), rate, *left
    bar = progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        transient=show is None,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, began = bar.add_task("", total=total, rate=0.0), time.perf_counter()

    def advance(count: int) -> None:
        (state,) = bar.tasks
        rate = state.speed or (state.completed + count) / (time.perf_counter() - began)
        bar.update(task, advance=count, rate=rate)

    timer = threading.Timer(0 if show else DELAY, bar.start)
    timer.start()
    try:
        yield advance
    finally:
        if not show:
            timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
