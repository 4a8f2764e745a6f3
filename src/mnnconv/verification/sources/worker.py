"""The process in which source frameworks run, so that a crash in one is an error and not the end of ours.

One serves every request of its parent, as importing a framework takes seconds. It ends when its parent does.
"""

from __future__ import annotations

import atexit
import functools
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mnnconv.frontends.oracles import SourceError
from mnnconv.isolation import Ended, Worker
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
            return child.call(function, framework, path, *arguments)
        except Ended as error:
            raise SourceError(f"{oracle.runtime} could not run {path}: {error}") from None
        finally:
            if printed := child.printed.strip():
                log.debug("%s", printed)


@functools.cache
def _child(parent: int) -> tuple[Worker, threading.Lock]:
    """One for each process: a fork must not share its parent's."""
    child = Worker(_TIMEOUT)
    atexit.register(lambda: child.close() if os.getpid() == parent else None)
    return child, threading.Lock()
