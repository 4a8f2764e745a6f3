"""Compiled programs and tuned choices on disk.

An entry is a file named by the digest of all that it depends on, so a stale one is never found. It starts with a
digest of its name and its content, so a damaged one is never used. It appears by a rename, so processes need no lock.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, staged
from mnnconv.system import cache_folder

log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size


def default_folder() -> Path:
    if chosen := os.environ.get("MNNCONV_CACHE"):
        return Path(chosen)
    return cache_folder() / "mnnconv"


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


class Cache:
    """The entries of one `identity`: a backend, and a device with its driver."""

    def __init__(self, folder: PathLike | None, identity: Sequence[str]) -> None:
        self.folder = Path(default_folder() if folder is None else folder) / identity[0] / digest(*identity)
        self._writable = True

    def read(self, name: str) -> bytes | None:
        try:
            stored = (self.folder / name).read_bytes()
        except OSError:
            return None
        seal, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        return content if seal == self._seal(name, content) else None

    def write(self, name: str, content: bytes) -> None:
        """A folder that cannot be written costs time at the next start, and nothing else."""
        if not self._writable:
            return
        try:
            with staged(self.folder / name) as temporary:
                temporary.write_bytes(self._seal(name, content) + content)
        except InvalidModelError as error:
            self._writable = False
            log.warning("kernels will be compiled again at each start: %s; set MNNCONV_CACHE to another folder", error)

    def _seal(self, name: str, content: bytes) -> bytes:
        return hashlib.sha256(f"{self.folder.name}/{name}\0".encode() + content).digest()
