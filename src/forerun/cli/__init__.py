"""The command line. Commands import NumPy and the engine only when they run, so that help is quick."""

import errno
import os
import signal
import sys
from typing import NoReturn

import typer

from forerun.cli.address import forget_service_link
from forerun.cli.app import COMMANDS, build_app
from forerun.cli.terminal import note, prepare_streams
from forerun.errors import ForerunError

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports death by SIGINT and SIGPIPE


def main() -> NoReturn:
    prepare_streams()
    forget_service_link()
    if os.environ.get("_FORERUN_COMPLETE"):  # a shell asks what may follow; typer answers and exits
        build_app()(prog_name="forerun")
    try:
        status = _dispatch(sys.argv[1:] or ["--help"])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except OSError as error:
        closed = _is_closed_pipe(error)
        _drop_output()
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        status = _PIPE_CLOSED if closed else _fail(cause)
    # Exit waits for the step in progress; Ctrl-C cuts that short.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(status)


def _dispatch(arguments: list[str]) -> int:
    if arguments[0] in COMMANDS:
        app, name, arguments = build_app(arguments[0]), f"forerun {arguments[0]}", arguments[1:]
    else:
        app, name = build_app(), "forerun"
    # Not `app()`, which has its own ideas about errors, Ctrl-C and closed pipes.
    command = typer.main.get_command(app)
    try:
        with command.make_context(name, arguments) as context:
            command.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    except typer.TyperException as error:
        path = getattr(getattr(error, "ctx", None), "command_path", "forerun")
        return _fail(f"{error.format_message()} (see `{path.strip()} --help`)", error.exit_code)
    except ForerunError as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; free some, or try --weights q4, a smaller --context or a smaller model")
    return 0


def _fail(message: str, status: int = 1) -> int:
    note("forerun: " + " ".join(message.splitlines()))
    return status


def _is_closed_pipe(error: OSError) -> bool:
    if sys.platform == "win32" and error.errno == errno.EINVAL and not (error.filename or error.winerror):
        return not sys.stdout.isatty()  # so its C library reports a write that nobody will read
    return isinstance(error, BrokenPipeError)


def _drop_output() -> None:
    """Python flushes at exit, and would meet the same fault again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
