"""Set up builds of stock MNN for `mnnconv verify --stock` and the tests: the Arm wheel under QEMU, and older releases.

Each gets a launcher that behaves as a Python with MNN. It takes Debian's apt and pip, and needs no root.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mnnconv" / "stock"
RELEASE = "3.6.1"
OLDER_RELEASES = ("3.0.0", "3.2.0")
#: In order: no float16 or dot product; float16 and sdot; i8mm too.
CORES = ("cortex-a53", "neoverse-n1", "max")


def launcher(name: str) -> Path:
    """The command for an Arm core or a release."""
    return FOLDER / "bin" / f"python-{name}"


def set_up_arm() -> None:
    root = _cached("arm-root", lambda to: _unpack("arm64", ["python3", "libstdc++6"], to))
    python = (root / "usr/bin/python3").resolve()
    wheels = ["--python-version", python.name.removeprefix("python")]
    wheels += ["--platform", "manylinux2014_aarch64", "--platform", "manylinux_2_28_aarch64"]
    site = _cached(f"arm-{RELEASE}", lambda to: _install([*wheels, f"MNN=={RELEASE}", "numpy"], to))
    qemu = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
    if qemu is None:
        sys.exit("QEMU is not installed; `apt-get install qemu-user` adds it")
    for core in CORES:
        _write_launcher(core, [qemu, "-L", root, "-cpu", core, python], PYTHONHOME=root / "usr", PYTHONPATH=site)


def set_up_release(release: str) -> None:
    python = Path(sys.executable).resolve()
    name = f"{release}-{sys.implementation.cache_tag}"
    site = _cached(name, lambda to: _install([f"MNN=={release}", "numpy<2"], to))  # they were built for NumPy 1
    _write_launcher(release, [python], PYTHONPATH=site)


def _cached(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache. It gets its name only when it is complete."""
    folder = FOLDER / name
    if not folder.exists():
        print(f"Setting up {folder}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            fill(Path(scratch) / name)
            (Path(scratch) / name).rename(folder)
    return folder


def _unpack(architecture: str, packages: list[str], root: Path) -> None:
    """Unpack Debian's packages and their dependencies. apt keeps its state in a scratch folder, not the system's."""
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        (state / "lists/partial").mkdir(parents=True)
        (state / "archives/partial").mkdir(parents=True)
        (state / "status").touch()
        options = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "true",
            "Dir::Cache": state,
            "Dir::State": state,
            "Dir::State::status": state / "status",
        }
        (state / "apt.conf").write_text("#clear APT::Update;\n")  # the system's hooks work on the system's folders
        apt = ["apt-get", "-qq", "-c", str(state / "apt.conf"), *(f"-o{key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=False)  # a third party's source may lack the architecture
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in sorted(state.glob("archives/*.deb")):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def _install(arguments: list[str], site: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "--target", site, *arguments], check=True)
    shutil.rmtree(site / "bin", ignore_errors=True)  # stock's console scripts report their use to a remote logger


def _write_launcher(name: str, python: list[str | Path], **environment: Path) -> None:
    """`-S` keeps the system's packages out. Bytecode is cached, as compiling it under emulation is slow."""
    variables = [f"{key}={value}" for key, value in environment.items()]
    command = ["env", "-u", "PYTHONDONTWRITEBYTECODE", *variables, *map(str, python), "-S"]
    path = launcher(name)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    subprocess.run([path, "-c", "import MNN, numpy"], check=True, stdout=subprocess.DEVNULL)
    print(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "builds",
        nargs="*",
        default=["arm", *OLDER_RELEASES],
        help="`arm`, or a release of MNN for this machine (default: %(default)s)",
    )
    builds = parser.parse_args().builds
    (FOLDER / "bin").mkdir(parents=True, exist_ok=True)
    try:
        for build in builds:
            if build == "arm":
                set_up_arm()
            else:
                set_up_release(build)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The set-up failed: {error}")


if __name__ == "__main__":
    main()
