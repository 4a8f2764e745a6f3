// Floats by their bits: the special values, and the operations that must be exact.
//
// A shader compiler may assume that no float is NaN or infinite, reorder arithmetic, and split an fma in two. So the
// special values are told by their bits, and what needs more than 24 bits is computed in integers.
// A function whose name starts with `cl_` stands for the built-in function of OpenCL C.

const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const HIDDEN_BIT = 0x00800000u;

// The float of these bits, of which a compiler knows nothing, as it cannot tell that `fold` is small.
fn opaque(bits: u32) -> f32 { return bitcast<f32>(bits | (block.fold >> 31u)); }
fn infinity() -> f32 { return opaque(INFINITE); }
fn not_a_number() -> f32 { return opaque(0x7fc00000u); }

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN; }
fn is_nan(x: f32) -> bool { return magnitude(x) > INFINITE; }
fn is_infinite(x: f32) -> bool { return magnitude(x) == INFINITE; }
fn is_normal(x: f32) -> bool { return magnitude(x) - HIDDEN_BIT < INFINITE - HIDDEN_BIT; }
fn has_sign(x: f32) -> bool { return bitcast<i32>(x) < 0; }
fn or_nan(y: f32, x: f32) -> f32 { return select(y, x, is_nan(x)); }

// A finite |x| is mantissa_of(x) * 2^exponent_of(x).
fn exponent_of(x: f32) -> i32 { return max(i32(magnitude(x) >> 23u), 1) - 150; }
fn mantissa_of(x: f32) -> u32 { return magnitude(x) - (u32(exponent_of(x) + 149) << 23u); }

// x * 2^n, in two steps so that each factor is a normal float.
fn scaled(x: f32, n: i32) -> f32 {
  let m = clamp(n, -252, 254);
  let first = m >> 1u;
  return opaque(bitcast<u32>(x * bitcast<f32>((first + 127) << 23u))) * bitcast<f32>((m - first + 127) << 23u);
}

// The upper word of a product.
fn multiply_high(a: u32, b: u32) -> u32 {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let first = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// Not by masking the bits, which LLVM 15 under Mesa compiled wrongly within GELU.
fn cl_copysign(x: f32, y: f32) -> f32 { return select(abs(x), -abs(x), has_sign(y)); }
fn cl_fmax(a: f32, b: f32) -> f32 { return select(select(max(a, b), a, is_nan(b)), b, is_nan(a)); }
fn cl_fmin(a: f32, b: f32) -> f32 { return select(select(min(a, b), a, is_nan(b)), b, is_nan(a)); }

// Correctly rounded. The device's quotient is a guess, and the remainder that it leaves fits in 32 bits.
fn cl_divide(a: f32, b: f32) -> f32 {
  let divisor = mantissa_of(b);
  let shift = u32(mantissa_of(a) < divisor);
  let dividend = mantissa_of(a) << shift;
  var q = u32(f32(dividend) / f32(divisor) * 0x1p23f);
  q += u32(i32(floor(f32(i32((dividend << 23u) - q * divisor)) / f32(divisor))));
  q += u32(2 * i32((dividend << 23u) - q * divisor) > i32(divisor));
  let y = scaled(f32(q), exponent_of(a) - exponent_of(b) - i32(shift) - 23);
  let sign = (bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN;
  return select(a / b, bitcast<f32>(bitcast<u32>(y) | sign), is_normal(a) & is_normal(b));
}

// Correctly rounded, in the same way.
fn cl_sqrt(x: f32) -> f32 {
  let shift = u32(exponent_of(x) + 1) & 1u;
  let square = mantissa_of(x) << shift;
  var q = u32(sqrt(f32(square) * 0x1p23f));
  q += u32(i32(floor(f32(i32((square << 23u) - q * q)) / f32(2u * q))));
  q += u32(i32((square << 23u) - q * q) > i32(q));
  let y = select(x, scaled(f32(q), (exponent_of(x) - i32(shift) - 23) >> 1u), is_normal(x));
  return select(y, not_a_number(), bitcast<u32>(x) > SIGN);
}

// Long division of the mantissas, eight bits at a time.
fn cl_fmod(a: f32, b: f32) -> f32 {
  if magnitude(a) >= INFINITE || magnitude(b) == 0u || is_nan(b) { return not_a_number(); }
  if magnitude(a) < magnitude(b) { return a; }
  var rest = mantissa_of(a) % mantissa_of(b);
  for (var bits = exponent_of(a) - exponent_of(b); bits > 0; bits -= 8) {
    rest = (rest << u32(min(bits, 8))) % mantissa_of(b);
  }
  return cl_copysign(scaled(f32(rest), exponent_of(b)), a);
}

// The nearest float with the 11 digits and the range of a half. A device's own conversion may truncate.
fn cl_round_to_half(x: f32) -> f32 {
  let rounded = (magnitude(x) + 0xfffu + ((magnitude(x) >> 13u) & 1u)) & ~0x1fffu;
  return or_nan(cl_copysign(bitcast<f32>(select(rounded, INFINITE, rounded >= 0x47800000u)), x), x);
}
