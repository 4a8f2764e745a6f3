"""Replacing a model together with its `.weight` file, so that no failure or kill loses both versions.

Two files cannot be renamed in one step. The old pair is first set aside under `backup_path`, and the new weights
arrive last. Whenever the process dies, either a whole pair is in place, or there are no weights and the backup is
whole. A model never lies beside weights that are not its own, which stock MNN would run without complaint.
"""

from __future__ import annotations

import logging
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, draft_of, replace_file, weight_path

log = logging.getLogger(__name__)

# Marks a backup folder that holds all the old files.
_WHOLE = ".whole"


def backup_path(model: PathLike) -> Path:
    return Path(os.path.realpath(model) + ".mnnconv-backup")


def last_whole(model: PathLike) -> PathLike:
    """`model`, or its backup if a kill interrupted its replacement."""
    backup = backup_path(model)
    if not (_is_interrupted(model) and os.path.exists(backup)):  # noqa: PTH110
        return model
    log.warning("the last write of %s was interrupted, so the version before it is read, from %s", model, backup)
    return backup


@contextmanager
def staged_model(path: PathLike, *, keep_weights: bool = False) -> Iterator[Path]:
    """A path for a draft. If the block succeeds, the draft and its weights replace `path` and its weights.

    If the draft has no weights, the old ones are removed, unless `keep_weights`. If `path` is a link, both files go
    to where it points, and the weights get a link too, as stock looks for them under the name that it is given.
    """
    target = Path(os.path.realpath(path))
    with draft_of(path) as draft:
        _settle(target)
        try:
            yield draft
        except InvalidModelError as error:
            raise InvalidModelError(str(error).replace(str(draft), os.fspath(path))) from None
        has_weights = weight_path(draft).exists()
        with _uninterrupted():
            if has_weights:
                _replace_pair(draft, target)
            else:
                replace_file(draft, target)
                if not keep_weights:
                    weight_path(target).unlink(missing_ok=True)
            if Path(path).is_symlink() and (has_weights or not keep_weights):
                _link_weights(Path(path), target)


def backup_folder(folder: Path) -> Path:
    return folder / ".mnnconv-backup"


@contextmanager
def staged_folder(path: PathLike, names: Sequence[str]) -> Iterator[Path]:
    """An empty folder for files among `names`. If the block succeeds, they replace all of those in `path`.

    A new folder appears in one step. One that exists keeps its other files, and may be a mount point. There the first
    of `names` leaves first and arrives last, so with it in place no two versions are mixed. After a kill between the
    two, the old files are in `backup_folder`, and the next call puts them back.
    """
    target = Path(os.path.realpath(path))
    exists = target.is_dir()
    with draft_of(target / "draft-of-folder" if exists else target) as draft:
        _settle_folder(target, names)
        draft.mkdir()
        yield draft
        with _uninterrupted():
            if not exists:
                draft.rename(target)
                return
            backup_folder(target).mkdir()
            try:
                _move(names, target, backup_folder(target))
                (backup_folder(target) / _WHOLE).touch()
                _move(names[::-1], draft, target)
            finally:
                _settle_folder(target, names)


def _move(names: Sequence[str], origin: Path, destination: Path) -> None:
    for name in names:
        if os.path.lexists(origin / name):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (origin / name).replace(destination / name)


def _settle_folder(target: Path, names: Sequence[str]) -> None:
    """Put the backup back if the replacement did not finish, and remove it."""
    backup = backup_folder(target)
    if not backup.is_dir():
        return
    if not (target / names[0]).exists():
        if (backup / _WHOLE).exists():  # so what is in place is new
            for name in names:
                (target / name).unlink(missing_ok=True)
            (backup / _WHOLE).unlink()
        _move(names[::-1], backup, target)
    shutil.rmtree(backup)


def _replace_pair(draft: Path, target: Path) -> None:
    weights, backup = weight_path(target), backup_path(target)
    if not (target.exists() and weights.exists()):
        replace_file(weight_path(draft), weights)
        replace_file(draft, target)
        return
    if not weights.is_file():
        raise InvalidModelError(f"cannot write {weights}: it is not a regular file")
    shutil.copymode(weights, weight_path(draft))
    try:
        shutil.copy2(target, backup)
        weights.replace(weight_path(backup))
        replace_file(draft, target)
        weight_path(draft).replace(weights)
    finally:
        _settle(target)


def _is_interrupted(model: PathLike) -> bool:
    # `os.path.exists` answers for a name that is too long, where `Path.exists` raises.
    return os.path.exists(f"{backup_path(model)}.weight") and not os.path.exists(weight_path(model))  # noqa: PTH110


def _settle(target: Path) -> None:
    """Put the backup back if the replacement did not finish, and remove it if it did."""
    backup = backup_path(target)
    weights = Path(f"{backup}.weight")
    if _is_interrupted(target):
        if backup.exists():
            backup.replace(target)
        weights.replace(weight_path(target))
    for leftover in filter(os.path.exists, (weights, backup)):
        leftover.unlink()


def _link_weights(link: Path, target: Path) -> None:
    named, weights = Path(f"{link}.weight"), weight_path(target)
    if os.path.realpath(named) == os.path.realpath(weights) and weights.exists():
        return
    named.unlink(missing_ok=True)
    if weights.exists():
        named.symlink_to(os.path.relpath(weights, os.path.realpath(link.parent)))


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and termination until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {s: signal.signal(s, lambda number, _: received.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
