"""The translation of OpenCL C to WGSL. Small kernels run on each API, so OpenCL vouches for what they mean."""

import dataclasses
import math

import numpy as np
import pytest

from mnnconv import UnsupportedError
from mnnconv.ir import F32, I32
from mnnconv.runtime.gpu import commands, sources
from mnnconv.runtime.gpu.cache import digest
from mnnconv.runtime.gpu.memory import Place
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning.view import View
from tests.runtime.cpu.test_elementwise import SPECIAL
from tests.runtime.gpu import metal

pytest.importorskip("pcpp")
from mnnconv.runtime.gpu.webgpu import shaders
from mnnconv.runtime.gpu.wgsl.builtins import Target
from mnnconv.runtime.gpu.wgsl.module import translate
from mnnconv.runtime.gpu.wgsl.types import UntranslatableError

pytestmark = pytest.mark.every_gpu
through_wgsl = pytest.mark.gpus("vulkan", "opengl", "metal")
GROUP = 64


@pytest.fixture
def run(monkeypatch, backends):
    """Runs `kernel void probe(...)` with an item for each element of the last axis of `y`, and gives `y`."""
    context, text = backends("desktop").context, sources.text

    def run(source, y, exact=False, **arrays):
        file = f"probe{digest(source)}"
        monkeypatch.setattr(sources, "text", lambda name: source if name == file else text(name))
        monkeypatch.setattr(sources, "EXACT", (file,) if exact else ())
        result = View.empty(y.shape, None, y.dtype)
        with context.reported():
            memory = context.upload(y)
            script = Script(context, {result.buffer: Place(memory)}, "setup")
            tensors = {name: View.of(array) for name, array in arrays.items()}
            script.launch(f"{file}.probe", (y.shape[-1],), GROUP, y=result, **tensors)
            linked = context.driver.commands(commands.link(context, script.launches, script.places)[0])
            linked.launch()
            linked.wait()
            context.driver.read(memory, y)
        return y

    return run


HELPERS = """
typedef struct { int first; float2 pair; } Both;
enum { ONE = 1, TWO, NINE = 9, TEN };
constant int squares[4] = {0, 1, 4, 9};
static int fall(int n) {
  int r = 0;
  switch (n) {
    case 1: r += 1;
    case 2: r += 2; if (n == 2) break;
    case 3: r += 4; break;
    default: return -1;
  }
  return r;
}
static void fill(int *cells, int n) { _Pragma("unroll") for (int i = 0; i < 2; i++) cells[i] = n + i; }
static void twice(int *n) { *n *= 2; }
static int second(global const int *p) { return p ? *++p : -5; }
"""
# Statements that set `r`, where x is [-7, 2, 3, 300, 0, 0, 0, 0] and `nan` is what it says.
MEANINGS = {
    "r = x[0] / x[1] * 100 + x[0] % x[1] * 10 + -7 % 3 + -7 / 2 * 1000;": -3311,
    "r = ((uint)x[0] >> 28) + (x[0] >> 1) + (x[0] < (uint)x[1]) + (-(uint)x[0] << x[1]);": 39,
    "r = (char)(x[3] - 100) * 1000 + (uchar)x[3] + (short)(x[3] * 200);": -61492,
    "const int4 m = (int4)(x[0], 1, (int2)(2, 3)) < 2; r = m.s0 + m.y + m.hi.x + 10 * (x[0] < 2) + 100 * any(m);": 108,
    "int4 v = x[1]; v.s13 = (int2)(5, 6); v.x++; r = v.x * 1000 + v.y * 100 + v.z * 10 + v.w;": 3526,
    "const int2 v = (int2)(x[0], x[1]) ? (int2)(1) : (int2)(2); r = v.x * 10 + v.y;": 12,
    "r = fall(x[1] - 1) * 1000 + fall(x[1]) * 100 + fall(2) * 10 + fall(x[3]) + fall(1) * 10000;": 77219,
    "int a[2][2] = {9}; fill(a[1], x[2]); fill(&a[0][1], 0); r = a[0][0] * 100 + a[1][x[1] - 1];": 904,
    "r = second(x + 1) * 10 + second(absent) + (absent == 0);": 26,
    "Both b = {x[1], (float2)(0.5f, 2.0f)}; b.first *= 3; b.pair.y += 1; r = b.first + 10 * b.pair.y + TWO * TEN;": 56,
    '_Pragma("unroll") for (int i = 8; i; i >>= 1) r += i; for (int i = 0; i < 9; i++) { if (i == 5) break; r++; }': 20,
    '_Pragma("unroll") for (int i = 0; i < 4; i++) { if (x[i] < 0) continue; r += x[i]; }': 305,
    "int n = 0; while (n++ < x[2]) r += n; r = r * 10 + n;": 64,
    "int n = 0; r = (x[0] > 0 && n++) + (x[0] < 0 || n++) + (x[1] ? n : n++); r = r * 10 + n;": 10,
    "r = squares[x[2]] * 10 + squares[2] + (*(global const int4 *)x).w + vload2(0, x + 1).y;": 397,
    "r = ((global const uchar *)x)[13] * 1000 + ((global const char4 *)x)[0].x + ((global const short *)x)[6];": 1293,
    "r = (nan < 1.0f) + (nan >= 1.0f) * 2 + (nan == nan) * 4 + (nan != 1.0f) * 8 + !nan * 16 + isnan(nan) * 32;": 40,
    "r = fmax(nan, 3.0f) + 10 * isnan(nan < 0.0f ? 0.0f : nan) + 100 * isinf(x[0] * INFINITY);": 113,
    "r = convert_int_sat(x[3] * 1e30f) - convert_uchar_sat(x[3]) + convert_int_sat(nan);": 2**31 - 256,
    "r = (int)(x[0] / 2.0f) + 10 * rint(x[1] + 0.5f);": 17,
    "tile[x[1] - 1] = (float4)(1, 2, 3, 4); r = tile[1].z; twice(&r);": 6,
}


def test_statements_mean_what_they_do_in_opencl(run):
    body = "\n".join(f"r = 0; {{ {code} }} y[{i}] = r;" for i, code in enumerate(MEANINGS))
    source = f"""{HELPERS}
        kernel void probe(global int *y, global const int *x, global const float *nans, global const int *absent) {{
          local float4 tile[2];
          if (get_global_id(0)) return;
          const float nan = nans[0];
          int r;
          {body}
        }}"""
    x = np.array([-7, 2, 3, 300, 0, 0, 0, 0], I32)
    y = run(source, np.zeros(len(MEANINGS), I32), x=x, nans=np.full(1, np.nan, F32))
    assert dict(zip(MEANINGS, y.tolist(), strict=True)) == MEANINGS


def floats(seed, count=1 << 14):
    """The special values, and normal floats: half of them of any size, and half near 1."""
    rng = np.random.default_rng(seed)
    exponents = np.where(np.arange(count) % 2, rng.uniform(-125, 127, count), rng.normal(0, 3, count))
    x = (rng.choice([-1, 1], count) * 2**exponents).astype(F32)
    pairs = np.meshgrid(SPECIAL, SPECIAL)[seed % 2].ravel()
    x[: pairs.size] = pairs
    return x


def computed(run, expressions, a, b, exact=False):
    stores = "".join(f"y[{row * a.size} + i] = {code};" for row, code in enumerate(expressions))
    source = f"""kernel void probe(global float *y, global const float *first, global const float *second) {{
          const int i = get_global_id(0);
          const float a = first[i], b = second[i];
          {stores}
        }}"""
    return run(source, np.zeros((len(expressions), a.size), F32), exact, first=a, second=b)


@through_wgsl
def test_functions_have_a_small_relative_error_at_any_size(run):
    unary = ["exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    unary += ["asin", "acos", "atan", "asinh", "acosh", "atanh"]
    a, b = floats(0), floats(1)
    with np.errstate(all="ignore"):
        expected = {f"{name}(a)": getattr(np, name)(a.astype(float)) for name in unary}
        expected |= {f"{name}(a, b)": getattr(np, name)(a.astype(float), b) for name in ("pow", "atan2")}
        expected["erf(a)"] = np.vectorize(math.erf)(a.astype(float))
        for actual, (code, wanted) in zip(computed(run, expected, a, b), expected.items(), strict=True):
            np.testing.assert_allclose(actual, wanted.astype(F32), rtol=1e-6, atol=2e-38, err_msg=code)


@through_wgsl
def test_division_the_square_root_and_the_remainder_are_exact(run):
    """A device may flush a subnormal result to zero."""
    a, b = floats(2), floats(3)
    with np.errstate(all="ignore"):
        expected = {"a / b": a / b, "sqrt(a)": np.sqrt(a), "fmod(a, b)": np.fmod(a, b)}
    for actual, (code, wanted) in zip(computed(run, expected, a, b, exact=True), expected.items(), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=np.finfo(F32).tiny, err_msg=code)


@through_wgsl
@pytest.mark.parametrize("feature", [False, True], ids=["without halves", "as the device is"])
def test_halves_round_to_nearest_and_items_may_share_a_word(run, monkeypatch, feature):
    def assemble(variant, kernel, group, aliased, device, *rest, assemble=shaders.assemble):
        device = dataclasses.replace(device, half_arithmetic=feature and device.half_arithmetic)
        return assemble(variant, kernel, group, aliased, device, *rest)

    monkeypatch.setattr(shaders, "assemble", assemble)
    x = np.append(np.clip(np.abs(floats(4, 1020)), 1e-4, None), np.array([65519, -65520, 2049, -2051], F32))
    source = """kernel void probe(global half *y, global const float *x, global const half *halves) {
          const int i = get_global_id(0);
          vstore_half(x[i], i, y);
          if (i < 256) vstorea_half4(vload4(i, x), i, y + 1024);
          vstore_half(vload_half(i, halves), 2048 + i, y);
        }"""
    with np.errstate(over="ignore"):
        halves = x.astype(np.float16)
    np.testing.assert_array_equal(run(source, np.ones((3, 1024), np.float16), x=x, halves=halves), [halves] * 3)


def test_a_byte_is_written_without_its_neighbours(run):
    source = "kernel void probe(global uchar *y) { const int i = get_global_id(0); if (i % 7) y[i] = i; }"
    i = np.arange(1024)
    np.testing.assert_array_equal(run(source, np.full(1024, 0xA5, np.uint8)), np.where(i % 7, i % 256, 0xA5))


def test_a_long_loop_runs_to_its_end_or_is_an_error(run, backends):
    source = """kernel void probe(global int *y, global const int *x) {
          int sum = 0;
          for (int i = 0; i < x[0]; i++) sum += x[1 + i % 2];
          y[get_global_id(0)] = sum;
        }"""

    def total(turns):
        return run(source, np.zeros(GROUP, I32), x=np.array([turns, 1, 3], I32))[0]

    if backends("desktop").device.cuts_loops:
        with pytest.raises(UnsupportedError, match="ends a loop after 65,535 turns"):
            total(70_000)
    else:
        assert total(70_000) == 140_000
    assert total(60_000) == 120_000


def translated(body, fixed=None):
    source = f"kernel void probe(global float4 *y, global float4 *x, int n) {{ local float4 tile[8]; {body} }}"
    return translate(source, "probe", Target(GROUP, half_arithmetic=False, exact=False), fixed or {}, ())


def test_constants_leave_no_loop_no_branch_and_no_binding():
    body = '_Pragma("unroll") for (int i = 0; i < n; i++) y[i] = x ? x[i] : (float4)i;'
    shader = translated(body, {"n": (3,), "x": ()})
    main = shader.source.partition("fn work() {")[2].partition("\n}")[0]
    assert [line.split("[")[1][:2] for line in main.splitlines()[1:]] == ["0i", "1i", "2i"]
    assert (shader.bindings, list(shader.offsets), shader.local_memory) == ((("y", True),), ["groups", "fold"], 128)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[0] = cbrt(x[0]);", r"unknown function cbrt, in `y\[0\] = cbrt\(x\[0\]\)`"),
        ("long wide = n;", "unknown type long"),
        ("if (n) y = x; y[0] = 0;", "within one buffer"),
        ("(n ? x : y)[0] = 0;", "not a pointer"),
        ("y[0].x = 1;", "races"),
        ("((local float *)tile)[n] = 1;", "only a global pointer"),
        ("float8 wide = 1; wide += wide;", "8 lanes"),
        ("goto end; end:;", "Goto"),
        ("y[0] = ;", "Invalid expression"),
        ("\n#error no such tile\n", "no such tile"),
    ],
)
def test_what_does_not_translate_is_an_error(body, message):
    with pytest.raises(UntranslatableError, match=message):
        translated(body)


@pytest.mark.skipif(not metal.AVAILABLE, reason="needs Node and `make naga`")
def test_naga_translates_for_metal_and_refuses_a_wrong_shader():
    """All other tests rely on it, through the `translated` fixture."""
    source = translated("tile[n] = x[0]; barrier(CLK_LOCAL_MEM_FENCE); y[0] = erf(tile[0]);").source
    assert "metal::threadgroup_barrier" in metal.translate(source)
    with pytest.raises(metal.TranslationError, match="cl_erf"):
        metal.translate(source.replace("fn cl_erf", "fn other"))
