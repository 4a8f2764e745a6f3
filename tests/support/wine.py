"""Wine, with a configuration folder of its own under `build`."""

import subprocess
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "wine"
_WINE = ["env", f"WINEPREFIX={FOLDER}", "WINEDEBUG=-all", "wine"]


def command():
    """What runs a Windows program. Two processes that fill the folder at once break it, so one does that first."""
    import fcntl

    FOLDER.parent.mkdir(exist_ok=True)
    with FOLDER.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([*_WINE, "cmd", "/c", "exit"], check=True, stdin=subprocess.DEVNULL)
    return _WINE
