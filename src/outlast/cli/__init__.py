"""The command line: parse options, call the library, print. Library imports are lazy, so `--help` is fast."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import outlast
from outlast.cli.cohort import cohort
from outlast.cli.compare import compare
from outlast.cli.contacts import contacts
from outlast.cli.demo import demo
from outlast.cli.evaluate import evaluate
from outlast.cli.export import export
from outlast.cli.fit import fit
from outlast.cli.options import add_jobs_option
from outlast.cli.plan import plan
from outlast.cli.predict import predict
from outlast.cli.printing import print_to_stderr
from outlast.cli.recalibrate import recalibrate
from outlast.cli.rows import rows
from outlast.cli.screen import screen
from outlast.cli.simulate import simulate
from outlast.errors import OutlastError, OutlastWarning, redact_passwords

_PARALLEL_COMMANDS = (fit, predict, evaluate, compare, screen, contacts)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    demo,
    fit,
    predict,
    evaluate,
    compare,
    recalibrate,
    export,
    screen,
    plan,
    rows,
    cohort,
    contacts,
    simulate,
):
    app.command()(add_jobs_option(command) if command in _PARALLEL_COMMANDS else command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Survival analysis, corrected for overfitting. Start with `outlast demo`."""
    if version or context.invoked_subcommand is None:
        print(f"outlast {outlast.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. A user error prints one line on standard error and exits with status 2.

    With `arguments=None`, read `sys.argv` and configure the process. Otherwise leave the process's settings alone.
    """
    if arguments is None:
        _configure_process()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OutlastWarning)  # commands print these as notes
            status = app(arguments, prog_name="outlast", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        _discard_stdout()
        sys.exit(141)
    except KeyboardInterrupt, typer.Abort:
        sys.exit(130)
    except OutlastError as error:
        _exit_with_error(str(error))
    except OSError as error:
        if arguments is None:
            _discard_stdout()
        _exit_with_error(f"{error.filename!r}: {error.strerror}." if error.filename else str(error))
    except MemoryError:
        _exit_with_error("There is not enough memory for this table; use fewer columns or levels.")
    except typer.TyperException as error:
        _exit_with_error(f"{error.format_message()} See --help.")
    sys.exit(status or 0)


def _configure_process() -> None:
    # SystemExit unwinds the stack, which removes temporary files. A signal that is ignored, as under nohup, stays so.
    for name in {"SIGTERM", "SIGHUP"} & vars(signal).keys():
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    # Garbage collection during imports and at exit otherwise takes a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(cache_home):  # "~" is not expanded if the user has no home directory
        os.environ.setdefault("OUTLAST_CACHE", os.path.join(cache_home, "outlast"))
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it logs warnings about its font cache
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may not cover column names
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def _discard_stdout() -> None:
    """Redirect standard output to the null device, so that the flush at exit cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _exit_with_error(message: str) -> NoReturn:
    print_to_stderr([f"Error: {redact_passwords(message)}"])  # any argument may be a database URL
    sys.exit(2)
