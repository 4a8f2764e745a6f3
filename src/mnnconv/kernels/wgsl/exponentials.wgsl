// Exponentials and logarithms, and what is made of them. WGSL bounds the error of its own only near zero, or only
// absolutely. These have a relative error below 1e-6 everywhere.

const LN_2 = 0.693147181f;
const LOG2_E = 1.44269504f;

// exp(x) * 2^shift. The first part of ln 2 has few digits, so that its product is exact.
fn shifted_exp(x: f32, shift: i32) -> f32 {
  let t = clamp(x, -105.0, 90.0);
  let n = round(t * LOG2_E);
  let rest = fma(n, 2.12194440e-4, opaque(bitcast<u32>(fma(n, -0.693359375, t))));
  return or_nan(scaled(exp(rest), i32(n) + shift), x);
}

fn cl_exp(x: f32) -> f32 { return shifted_exp(x, 0); }

fn cl_expm1(x: f32) -> f32 {
  let tail = 1.0 / 5040 + x * (1.0 / 40320 + x * (1.0 / 362880 + x * (1.0 / 3628800 + x * (1.0 / 39916800))));
  let series = x + x * x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * tail)))));
  return select(cl_exp(x) - 1.0, series, magnitude(x) < magnitude(1.0));
}

fn cl_tanh(x: f32) -> f32 {
  let e = cl_expm1(-2.0 * abs(x));
  return cl_copysign(e / (e + 2.0), x);
}

fn cl_sinh(x: f32) -> f32 {
  let small = cl_expm1(abs(x));
  let large = shifted_exp(abs(x), -1);
  let y = select(large - 0.25 / large, 0.5 * (small + small / (small + 1.0)), magnitude(x) < magnitude(1.0));
  return cl_copysign(y, x);
}

fn cl_cosh(x: f32) -> f32 {
  let e = shifted_exp(abs(x), -1);
  return e + 0.25 / e;
}

// Least-squares fits: of erf(x) / x below 1, and of log2(erfc(x)) from 1 to 4.
fn cl_erf(x: f32) -> f32 {
  let u = x * x;
  let inner = -0.0268543288 + u * (0.00518931194 + u * (-0.0008018855 + u * 7.88249712e-5));
  let near = x * (1.12837917 + u * (-0.376126269 + u * (0.112835975 + u * inner)));
  let t = min(abs(x), 4.0) - 1.0;
  let outer = -0.0597966433 + t * (0.0141403048 + t * (-0.00254030506 + t * 0.000243476633));
  let far = 1.0 - exp2(-2.66841672 + t * (-3.80722279 + t * (-1.21638142 + t * outer)));
  return select(or_nan(cl_copysign(far, x), x), near, magnitude(x) < magnitude(1.0));
}

// log(1 + x) for x from -0.3 to 0.42, by the series of atanh.
fn log_near_one(x: f32) -> f32 {
  let s = x / (2.0 + x);
  let u = s * s;
  return x - s * (x - u * (2.0 / 3 + u * (2.0 / 5 + u * (2.0 / 7 + u * (2.0 / 9)))));
}

// (m, e) for a finite |x| = m * 2^e other than zero, where m lies between the square roots of a half and of two.
fn split(x: f32) -> vec2<f32> {
  let bits = bitcast<i32>(f32(mantissa_of(x)));
  let e = (bits - 0x3f3504f3) >> 23u;
  return vec2(bitcast<f32>(bits - (e << 23u)), f32(e + exponent_of(x)));
}

fn cl_log(x: f32) -> f32 {
  if magnitude(x) == 0u { return -infinity(); }
  if has_sign(x) { return not_a_number(); }
  let parts = split(x);
  return select(fma(parts.y, LN_2, log_near_one(parts.x - 1.0)), x, magnitude(x) >= INFINITE);
}

fn cl_log1p(x: f32) -> f32 { return select(cl_log(1.0 + x), log_near_one(x), magnitude(x) < magnitude(0.3)); }

fn cl_asinh(x: f32) -> f32 {
  let a = abs(x);
  if magnitude(x) > magnitude(1e9) { return cl_copysign(cl_log(a) + LN_2, x); }
  return cl_copysign(cl_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a))), x);
}

fn cl_acosh(x: f32) -> f32 {
  if bitcast<i32>(x) < bitcast<i32>(1.0f) { return not_a_number(); }
  if magnitude(x) > magnitude(1e9) { return cl_log(x) + LN_2; }
  let t = x - 1.0;
  return cl_log1p(t + sqrt(t * (x + 1.0)));
}

fn cl_atanh(x: f32) -> f32 { return cl_copysign(0.5 * cl_log1p(cl_divide(2.0 * abs(x), 1.0 - abs(x))), x); }

// log2(m) for an `m` from `split`, as a part of 12 digits and the rest. Each squaring gives one bit.
fn long_log2(m: f32) -> vec2<f32> {
  if abs(m - 1.0) < 0x1p-9f { return vec2(0.0, log_near_one(m - 1.0) * LOG2_E); }
  var power = mantissa_of(m) << 8u;
  var bits = 0u;
  for (var i = 0; i < 31; i++) {
    power = multiply_high(power, power);
    bits = (bits << 1u) | (power >> 31u);
    power <<= 1u - (power >> 31u);
  }
  let fraction = i32(bits | (u32(m < 1.0) << 31u));
  let first = (fraction + 0x40000) & ~0x7ffff;
  return vec2(f32(first), f32(fraction - first)) * 0x1p-31f;
}

// a^y for a finite y and a finite a above zero. The two large terms of y * log2(a) are exact products.
fn finite_power(a: f32, y: f32) -> f32 {
  if floor(y) == y && abs(y) <= 8.0 {
    var product = a;
    for (var i = 1.0; i < abs(y); i += 1.0) { product *= a; }
    return select(product, cl_divide(1.0, product), y < 0.0);
  }
  let parts = split(a);
  let logarithm = long_log2(parts.x);
  let t = clamp(y, -0x1p32f, 0x1p32f);
  let first = bitcast<f32>(bitcast<u32>(t) & ~0xfffu);
  let terms = vec3(first * parts.y, first * logarithm.x, (t - first) * (parts.y + logarithm.x) + t * logarithm.y);
  let whole = round(terms);
  return scaled(exp2(dot(terms - whole, vec3(1.0))), i32(clamp(dot(whole, vec3(1.0)), -1e3, 1e3)));
}

fn cl_pow(x: f32, y: f32) -> f32 {
  if magnitude(y) == 0u || bitcast<u32>(x) == bitcast<u32>(1.0f) { return 1.0; }
  if is_nan(x) || is_nan(y) { return not_a_number(); }
  let whole = floor(y) == y;
  let limit = magnitude(x) == 0u || is_infinite(x);
  if has_sign(x) && !whole && !limit { return not_a_number(); }
  var power = 1.0;
  if magnitude(x) != magnitude(1.0) {
    power = select(0.0, infinity(), (magnitude(x) > magnitude(1.0)) != has_sign(y));
    if !limit && !is_infinite(y) { power = finite_power(abs(x), y); }
  }
  let odd = whole && !is_infinite(y) && 2.0 * floor(0.5 * y) != y;
  return select(power, cl_copysign(power, x), odd);
}
