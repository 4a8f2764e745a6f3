"""Running a command: the one place where a failure becomes a message and an exit code."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from mnnconv.cli.commands import COMMANDS
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import InvalidModelError, MnnconvError, UnsupportedError, UsageError, suggestion
from mnnconv.system import writing_to_pipe

INTERNAL_ERROR = 70  # EX_SOFTWARE, so that no script takes a bug for a verdict on its model


class _Terminated(BaseException):
    """SIGTERM as an exception, so that temporary files and child processes are cleaned up."""


def execute(program: str, module: str, attribute: str, arguments: list[str]) -> int:
    """Run the command that is `attribute` of a module in `commands`. `program` is its name in the help."""
    with Terminal(json="--json" in arguments) as terminal, _terminable():
        try:
            code = _invoke(find_command(module, attribute), program, arguments, terminal)
            with writing_to_pipe():
                sys.stdout.flush()
            return code
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + 13
        except KeyboardInterrupt:
            return terminal.fail("interrupted", 128 + signal.SIGINT)
        except _Terminated:
            return terminal.fail("terminated", 128 + signal.SIGTERM)
        except Exception as error:
            if terminal.debug:
                terminal.traceback(error)
            failure = _explained(error)
            return terminal.fail(str(failure), failure.exit_code, getattr(failure, "problems", ()))


def find_command(name: str, attribute: str = "command") -> click.Command:
    if name in (*COMMANDS, "mnnquant"):
        return getattr(importlib.import_module(f"mnnconv.cli.commands.{name}"), attribute)
    hint = suggestion(name, COMMANDS) or f"; start with one of {', '.join(COMMANDS)}"
    raise UsageError(f"unknown command {name!r}{hint}")


def _invoke(command: click.Command, name: str, arguments: list[str], terminal: Terminal) -> int:
    settings: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "obj": terminal}
    try:
        with command.make_context(name, arguments, **settings) as context:
            return command.invoke(context) or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return UsageError.exit_code
    except click.ClickException as error:
        message = error.format_message().rstrip(".")
        raise UsageError(message[:1].lower() + message[1:]) from None


def _explained(error: Exception) -> MnnconvError:
    if isinstance(error, MnnconvError):
        return error
    if isinstance(error, MemoryError):
        return UnsupportedError("there is not enough memory for this model")
    if isinstance(error, OSError) and error.strerror:
        return InvalidModelError(f"{error.filename or 'cannot read or write'}: {error.strerror}")
    bug = MnnconvError(f"mnnconv has a bug ({type(error).__name__}: {error}); --debug shows where")
    bug.exit_code = INTERNAL_ERROR
    return bug


@contextmanager
def _terminable() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
