#!/usr/bin/env bash
# Builds a manylinux wheel from the sdist into dist/, installs it where there is no compiler, and uses it.
# Usage: linux_wheel.sh PYTHON_VERSION [lowest]. With `lowest`, each dependency is at its declared bound.
# The compiler and the C library are the releases in cibuildwheel's image, from conda-forge, so it needs no Docker.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$1
tools=$PWD/.venv/bin
work=$PWD/build/linux-wheel
machine=$(uname -m)
subdir=linux-${machine/x86_/}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

from_conda() {
  local folder=$work/$1
  [ -d "$folder/bin" ] || micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "${@:2}"
}
from_conda compiler "gcc_impl_$subdir=14" "sysroot_$subdir=2.28"
from_conda "python-$version" "python=$version"
python=$work/python-$version/bin/python

rm -rf "$work"/{source,built,repaired,"env-$version"}
"$tools/uv" build --quiet --sdist --python "$python" --out-dir "$work/built"
mkdir "$work/source"
tar -xf "$work"/built/*.tar.gz --strip-components 1 -C "$work/source"
# The sources are always at one path, so that a compiler cache serves every Python.
CC=$work/compiler/bin/$machine-conda-linux-gnu-gcc CMAKE_C_COMPILER_LAUNCHER=$(command -v ccache || true) \
  "$tools/uv" build --quiet --wheel --python "$python" --out-dir "$work/built" "$work/source"
PATH=$tools:$PATH auditwheel repair --plat "manylinux_2_28_$machine" --wheel-dir "$work/repaired" "$work"/built/*.whl
mkdir -p dist
cp "$work"/built/*.tar.gz "$work"/repaired/*.whl dist

env=$work/env-$version
"$python" -m venv "$env"
if [ "${2-}" = lowest ]; then
  "$tools/uv" pip install --quiet --python "$env/bin/python" --resolution lowest-direct --only-binary :all: \
    -r pyproject.toml
fi
PATH=$env/bin pip install --quiet --no-compile --only-binary :all: "$work"/repaired/*.whl
PATH=$env/bin python scripts/smoke_test.py
