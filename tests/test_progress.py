import io
import sys
import time

import pytest

from outlast import progress


@pytest.mark.parametrize(
    ("is_terminal", "delay", "is_visible"), [(True, 0.0, True), (True, 60.0, False), (False, 0.0, False)]
)
def test_only_a_slow_task_on_a_terminal_is_displayed(monkeypatch, is_terminal, delay, is_visible):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setenv("TERM", "xterm")
    with progress.track_task("Fitting"):
        for _ in progress.track_items(range(200 if is_visible else 3), "Imputing"):
            time.sleep(0 if "Imputing" in stream.getvalue() else 0.05)
    if is_visible:
        assert "Imputing" in stream.getvalue()
    else:
        assert stream.getvalue() == ""
