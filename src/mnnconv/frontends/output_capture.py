"""Captures a framework's console output."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from mnnconv.system import plain_streams

log = logging.getLogger(__name__)


@contextmanager
def quiet() -> Iterator[None]:
    """Send to the debug log what is printed inside. Native code prints too, so the descriptors are redirected."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as captured:
        try:
            for descriptor in saved:
                os.dup2(captured.fileno(), descriptor)
            with plain_streams():
                yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            captured.seek(0)
            if text := captured.read().decode(errors="replace").strip():
                log.debug("%s", text)
