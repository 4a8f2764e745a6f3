"""A folder that lists the files which a job wrote in it, so that the next job can tell those from the user's."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mnnconv.files import read_bytes
from mnnconv.pipeline.outputs import ClobberError, FileUse, protect_listed_folder
from mnnconv.staging import backup_folder, staged_folder

#: In the format of `sha256sum`.
LISTING = "mnnconv.sha256"
_ENTRY = re.compile(r"([0-9a-f]{64})  ((?:\w+/)*\w[\w.]*)", re.ASCII)


def publish(folder: Path, contents: Mapping[str, Sequence[bytes | memoryview]], files: FileUse) -> None:
    """Write each file from its parts, in place of all that the last job wrote. The names may have folders.

    A file that does not change keeps its time, so that it is not built again.
    """
    new, old = {name: _digest(parts) for name, parts in sorted(contents.items())}, _listed(folder)
    names = list(new | old)
    protect_listed_folder(folder, {name: {new.get(name), old.get(name)} for name in names}, files)
    listing = "".join(f"{digest}  {name}\n" for name, digest in new.items())
    with staged_folder(folder, [LISTING, *names]) as draft:
        for name, parts in {LISTING: [listing.encode()], **contents}.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("xb") as file:
                file.writelines(parts)
            if name in old and old[name] == new[name] and (folder / name).exists():
                shutil.copystat(folder / name, draft / name)
    for name in old.keys() - new.keys():
        with suppress(OSError):  # it is not empty
            (folder / name).parent.rmdir()


def _digest(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _listed(folder: Path) -> dict[str, str]:
    """The digest of each file. After a kill, the listing is in the backup."""
    path = next(filter(os.path.lexists, (folder / LISTING, backup_folder(folder) / LISTING)), None)
    lines = read_bytes(path).decode("latin-1").splitlines() if path else []
    entries = [entry for line in lines if (entry := _ENTRY.fullmatch(line))]
    if len(entries) < len(lines):
        raise ClobberError(f"the output would replace {path}, which mnnconv did not write; choose another folder")
    return {entry[2]: entry[1] for entry in entries}
