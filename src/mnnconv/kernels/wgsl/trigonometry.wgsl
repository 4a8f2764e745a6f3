// Trigonometric functions. WGSL bounds the error of its own only absolutely, at 2^-11, and only up to pi.

const HALF_PI = 1.57079633f;

// The bits of 2 / pi after the point, behind a word of zeros.
var<private> two_by_pi =
  array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);

fn word_of_two_by_pi(first_bit: u32) -> u32 {
  let shift = first_bit & 31u;
  return (two_by_pi[first_bit >> 5u] << shift) | ((two_by_pi[(first_bit >> 5u) + 1u] >> 1u) >> (31u - shift));
}

// (sin |x|, cos x). Payne and Hanek's reduction: of x * 2 / pi, only two bits ahead of the point matter.
fn sine_and_cosine(x: f32) -> vec2<f32> {
  if magnitude(x) >= INFINITE { return vec2(not_a_number()); }
  var angle = abs(x);
  var quadrant = 0u;
  if angle > 0.5 * HALF_PI {
    let m = mantissa_of(x);
    let first_bit = u32(exponent_of(x) + 30);
    let middle = word_of_two_by_pi(first_bit + 32u);
    let low = m * middle + multiply_high(m, word_of_two_by_pi(first_bit + 64u));
    let high = m * word_of_two_by_pi(first_bit) + multiply_high(m, middle) + u32(low < m * middle);
    quadrant = (high + 0x20000000u) >> 30u;
    angle = (f32(i32((high << 2u) | (low >> 30u))) + f32(low << 2u) * 0x1p-32f) * (HALF_PI * 0x1p-32f);
  }
  let u = angle * angle;
  let sine = angle + angle * u * (-1.0 / 6 + u * (1.0 / 120 + u * (-1.0 / 5040 + u * (1.0 / 362880))));
  let cosine = 1.0 + u * (-0.5 + u * (1.0 / 24 + u * (-1.0 / 720 + u * (1.0 / 40320 - u * (1.0 / 3628800)))));
  let turned = select(vec2(sine, cosine), vec2(cosine, -sine), (quadrant & 1u) != 0u);
  return select(turned, -turned, quadrant >= 2u);
}

fn cl_sin(x: f32) -> f32 { return sine_and_cosine(x).x * cl_copysign(1.0, x); }
fn cl_cos(x: f32) -> f32 { return sine_and_cosine(x).y; }

fn cl_tan(x: f32) -> f32 {
  let both = sine_and_cosine(x);
  return cl_divide(both.x, both.y) * cl_copysign(1.0, x);
}

// The angle is brought below pi / 8, where the series is short.
fn cl_atan2(y: f32, x: f32) -> f32 {
  if is_nan(x) || is_nan(y) { return not_a_number(); }
  let steep = magnitude(y) > magnitude(x);
  var t = cl_divide(abs(select(y, x, steep)), abs(select(x, y, steep)));
  if magnitude(x) == magnitude(y) { t = f32(magnitude(x) != 0u); }
  let wide = t > 0.414213562;
  if wide { t = (t - 1.0) / (t + 1.0); }
  let u = t * t;
  let tail = 1.0 / 9 + u * (-1.0 / 11 + u * (1.0 / 13 + u * (-1.0 / 15 + u * (1.0 / 17))));
  var angle = t + t * u * (-1.0 / 3 + u * (1.0 / 5 + u * (-1.0 / 7 + u * tail)));
  if wide { angle += 0.5 * HALF_PI; }
  if steep { angle = HALF_PI - angle; }
  if has_sign(x) { angle = 2.0 * HALF_PI - angle; }
  return cl_copysign(angle, y);
}

fn cl_atan(x: f32) -> f32 { return cl_atan2(x, 1.0); }
fn cl_asin(x: f32) -> f32 { return cl_atan2(x, cl_sqrt((1.0 - x) * (1.0 + x))); }
fn cl_acos(x: f32) -> f32 { return cl_atan2(cl_sqrt((1.0 - x) * (1.0 + x)), x); }
