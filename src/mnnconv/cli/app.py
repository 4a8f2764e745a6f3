"""The table of commands, and the one place where a failure becomes a message and an exit code."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from mnnconv import __version__
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import InvalidModelError, MnnconvError, UnsupportedError, UsageError

# A command's module is imported only when it runs, so the help has the summaries here.
COMMANDS = {
    "convert": "Convert an ONNX, TensorFlow, TFLite or Caffe model to .mnn.",
    "verify": "Check that an .mnn file gives its source's answer.",
    "bench": "Measure load time, latency and memory.",
    "run": "Run an .mnn file, and show or save its outputs.",
    "inspect": "Show the inputs, outputs and ops of an .mnn file.",
    "build": "Convert and verify the models that a TOML file lists.",
}
INTERNAL_ERROR = 70  # EX_SOFTWARE, so that no script takes a bug for a verdict on its model


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            import difflib

            close = difflib.get_close_matches(cmd_name, COMMANDS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the commands are {', '.join(COMMANDS)}"
            raise UsageError(f"unknown command {cmd_name!r}; {hint}")
        return importlib.import_module(f"mnnconv.cli.commands.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_Commands,
    epilog="Exit codes: 0 done, 1 a check failed, 2 wrong usage, 3 unreadable or invalid file, 4 unsupported.",
)
@click.version_option(__version__, "-V", "--version", message="mnnconv %(version)s")
def group() -> None:
    """Convert models to MNN, then verify, quantize and benchmark them.

    \b
      mnnconv convert model.onnx -o model.mnn --verify
      mnnconv bench model.mnn
    """


class _Terminated(BaseException):
    """SIGTERM as an exception, so that temporary files and child processes are cleaned up."""


def execute(command: click.Command, name: str, arguments: Sequence[str] | None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with Terminal(json="--json" in arguments) as terminal, _terminable():
        try:
            code = _invoke(command, name, arguments, terminal)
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
                sys.excepthook(type(error), error, error.__traceback__)
            failure = explain(error)
            return terminal.fail(str(failure), failure.exit_code, getattr(failure, "problems", ()))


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


def explain(error: Exception) -> MnnconvError:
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
