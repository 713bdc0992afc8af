"""Start-stop (counting-process) rows, from a table of subjects and long tables of measurements and events."""

from outlast.data.start_stop.builder import build_start_stop_rows
from outlast.data.start_stop.result import StartStopRows

__all__ = ["StartStopRows", "build_start_stop_rows"]
