"""A progress bar for tasks of the main thread that last over DELAY_SECONDS, if standard error is a terminal."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


@dataclass(eq=False)
class Task:
    """A running task. `total` is its number of steps, or None if that is unknown."""

    description: str
    total: int | None
    completed: int = 0


_active_tasks: list[Task] = []  # outermost first


@contextmanager
def track_task(description: str, total: int | None = None) -> Iterator[Task]:
    """Report the progress of the enclosed block, which may increment the task's `completed`."""
    task = Task(description, total)
    if not (sys.stderr and sys.stderr.isatty()) or threading.current_thread() is not threading.main_thread():
        yield task
        return
    finished = threading.Event()
    renderer = None if _active_tasks else threading.Thread(target=_render_progress, args=(finished,), daemon=True)
    _active_tasks.append(task)
    try:
        if renderer:
            renderer.start()
        yield task
    finally:
        _active_tasks.remove(task)
        finished.set()
        if renderer:
            renderer.join()


def track_items[Item](items: Iterable[Item], description: str) -> Iterator[Item]:
    """Yield `items`, and report each as one step of a task."""
    with track_task(description, len(items) if isinstance(items, Sized) else None) as task:
        for item in items:
            yield item
            task.completed += 1


def _render_progress(finished: threading.Event) -> None:
    """Draw one bar until `finished` is set: that of the outermost task with a total, or else of the outermost."""
    if finished.wait(DELAY_SECONDS):
        return
    with Progress(
        SpinnerColumn(), "{task.description}", BarColumn(), TaskProgressColumn(), console=Console(stderr=True),
        auto_refresh=False, redirect_stdout=False, redirect_stderr=False, transient=True,
    ) as bar:  # fmt: skip
        while not finished.is_set():
            if task := min(_active_tasks.copy(), key=lambda task: task.total is None, default=None):
                task_id = bar.add_task(task.description, total=task.total, completed=task.completed)
                finished.wait(_REFRESH_SECONDS)
                bar.remove_task(task_id)
