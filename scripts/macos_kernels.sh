#!/usr/bin/env bash
# Compiles and links the kernels and the engine for macOS, on Arm and on x86-64. Nothing here can run the result.
# Zig's package has Clang together with macOS's C headers.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/macos
zig=$work/ziglang/zig

[ -x "$zig" ] || .venv/bin/uv pip install --quiet --python .venv/bin/python --target "$work" ziglang==0.17.0
for tool in ar ranlib; do
  printf '#!/bin/sh\nexec "%s" %s "$@"\n' "$zig" $tool >"$work/$tool"
  chmod +x "$work/$tool"
done
for processor in aarch64 x86_64; do
  # `zig cc` gives -march another meaning, so it only links.
  cat >"$work/$processor-cc" <<EOF
#!/bin/sh
case " \$* " in
  *" -c "*) exec "$zig" clang --target=$processor-apple-macos11 -nostdinc -isystem "$work/ziglang/lib/include" \
    -isystem "$work/ziglang/lib/libc/include/any-darwin-any" "\$@" ;;
  *) exec "$zig" cc -target $processor-macos.11.0 "\$@" ;;
esac
EOF
  chmod +x "$work/$processor-cc"
  CC=$work/$processor-cc cmake -S tests/runtime/cpu/replay -B "$work/$processor" --log-level WARNING \
    -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=$processor -DCMAKE_BUILD_TYPE=Release -DLEFT_OUT=nothing \
    -DCMAKE_AR="$work/ar" -DCMAKE_RANLIB="$work/ranlib" -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
  cmake --build "$work/$processor" --parallel 2
done
