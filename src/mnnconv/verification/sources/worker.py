"""The process in which source frameworks run, so that a crash in one is an error and not the end of ours.

One serves every request of its parent, as importing a framework takes seconds. It ends when its parent does.
"""

from __future__ import annotations

import atexit
import functools
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mnnconv.errors import MnnconvError
from mnnconv.frontends.oracles import SourceError
from mnnconv.isolation import Child, Ended
from mnnconv.verification.sources import oracle_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT = 3600


def call(function: Callable[..., T], framework: str, path: Path, *arguments: Any) -> T:
    """`function(framework, path, *arguments)`, from a function of `sources`."""
    oracle = oracle_of(framework)
    oracle.check_installed()
    child, lock = _child(os.getpid())
    with lock:
        try:
            failure, result = child.ask((Path.cwd(), function, (framework, path, *arguments)))
        except Ended as error:
            raise SourceError(f"{oracle.runtime} could not run {path}: {error}") from None
        finally:
            if printed := child.printed.strip():
                log.debug("%s", printed)
    if failure:
        raise failure
    return result


@functools.cache
def _child(parent: int) -> tuple[Child, threading.Lock]:
    """A fork must not share its parent's."""
    child = Child(["-m", __name__], _TIMEOUT)
    atexit.register(lambda: child.close() if os.getpid() == parent else None)
    return child, threading.Lock()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        folder, function, arguments = pickle.load(sys.stdin.buffer)
        os.chdir(folder)
        reply: tuple[MnnconvError | None, Any]
        try:
            reply = None, function(*arguments)
        except MnnconvError as error:
            reply = error, None
        sys.stdout.flush()
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
