"""Metal's language without Metal: naga, which wgpu translates shaders with, runs in Node as WebAssembly."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

NAGA = Path(__file__).parents[3] / "build" / "naga"
AVAILABLE = bool(shutil.which("node")) and (NAGA / "node_modules" / "naga-wasm").is_dir()

_SERVER = """
import { createInterface } from "node:readline";
import { translate } from "naga-wasm";

for await (const line of createInterface({ input: process.stdin })) {
  try {
    const options = { langVersion: [2, 3] };
    console.log(JSON.stringify({ msl: translate({ from: "wgsl", to: "msl", source: JSON.parse(line), options }) }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.formatted ?? String(error) }));
  }
}
"""


class TranslationError(Exception):
    pass


@functools.cache
def _server():
    """It ends with its input, when this process does."""
    command = ["node", "--input-type=module", "--eval", _SERVER]
    return subprocess.Popen(command, cwd=NAGA, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


@functools.cache
def translate(wgsl):
    """To version 2.3 of the language, that of macOS 11."""
    server = _server()
    print(json.dumps(wgsl), file=server.stdin, flush=True)
    answer = json.loads(server.stdout.readline())
    if "error" in answer:
        raise TranslationError(answer["error"])
    return answer["msl"]
