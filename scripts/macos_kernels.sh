#!/usr/bin/env bash
# Compiles and links the kernels and the engine for macOS, on Arm and on x86-64. Nothing here can run the result.
# Zig's package has Clang together with macOS's C headers.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/macos
zig=$work/ziglang/zig

[ -x "$zig" ] || .venv/bin/uv pip install --quiet --python .venv/bin/python --target "$work" ziglang
for tool in ar ranlib; do
  printf '#!/bin/sh\nexec "%s" %s "$@"\n' "$zig" $tool >"$work/$tool"
  chmod +x "$work/$tool"
done
for processor in aarch64 x86_64; do
  CC="$zig cc -target $processor-macos" cmake -S tests/runtime/cpu/replay -B "$work/$processor" --log-level WARNING \
    -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=$processor -DCMAKE_BUILD_TYPE=Release -DLEFT_OUT=nothing \
    -DCMAKE_AR="$work/ar" -DCMAKE_RANLIB="$work/ranlib" -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
  cmake --build "$work/$processor" --parallel 2
done
