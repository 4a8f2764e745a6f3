#!/usr/bin/env bash
# Cross-compiles a Windows wheel into dist/, installs it in a Windows Python under Wine, and uses it there.
# Its arguments go to pytest in that Python. It takes micromamba, and Debian's wine and gcc-mingw-w64-x86-64.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/windows-wheel
host=$PWD/.venv/bin/python
version=$("$host" -c 'import sysconfig; print(sysconfig.get_python_version())')
tag=cp${version/./}
windows=$work/python-$version

# NumPy needs functions that Wine's own C library lacks. Microsoft's comes with the Python.
export WINEPREFIX=$PWD/build/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml='
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
python() { wine "$windows/python.exe" "$@" < <(:) 2>&1 | cat; } # it starts with pipes or a terminal only

if [ ! -f "$windows/ready" ]; then
  rm -rf "$windows"
  micromamba create --quiet --yes --prefix "$windows" --platform win-64 --channel conda-forge "python=$version"
  .venv/bin/uv pip install --quiet --python "$host" --python-platform windows --only-binary :all: \
    --target "$windows/Lib/site-packages" -r pyproject.toml --extra llm MNN==3.6.1 hypothesis pip pytest pytest-xdist
  rm -rf "$windows/Lib/site-packages/bin"
  touch "$windows/ready"
fi

wine winecfg -v win10
# Extensions in Rust, as safetensors is, take random numbers from a library that Wine 8 lacks.
x86_64-w64-mingw32-gcc -shared -x c - -o "$windows/bcryptprimitives.dll" <<'EOF'
unsigned char SystemFunction036(void *, unsigned long);
int ProcessPrng(void *data, unsigned long long size) { return SystemFunction036(data, size); }
EOF

rm -rf "$work/built"
_PYTHON_HOST_PLATFORM=win-amd64 SETUPTOOLS_EXT_SUFFIX=.$tag-win_amd64.pyd CC=x86_64-w64-mingw32-gcc \
  CMAKE_C_COMPILER_LAUNCHER=$(command -v ccache || true) \
  .venv/bin/uv build --quiet --wheel --python "$host" --out-dir "$work/built" \
  -Ccmake.define.CMAKE_SYSTEM_NAME=Windows -Ccmake.define.CMAKE_SYSTEM_PROCESSOR=AMD64 \
  -Ccmake.define.Python_INCLUDE_DIR="$windows/include" \
  -Ccmake.define.Python_LIBRARY="$windows/libs/python${tag#cp}.lib"
mkdir -p dist
cp "$work"/built/*.whl dist

python -m pip install --quiet --no-index --no-deps --no-compile --force-reinstall --no-warn-script-location \
  "Z:$(echo "$work"/built/*.whl)"
python scripts/smoke_test.py
if [ $# != 0 ]; then
  python -m pytest -p no:cacheprovider "$@"
fi
