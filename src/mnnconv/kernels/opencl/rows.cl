/* Kernels that combine the `length` elements of each of `count` rows, through local memory.

   A work-group has GROUP items, and `team` of them share a row; both are powers of two. Neighbouring items read
   neighbouring elements: of one row if those are adjacent, and otherwise of neighbouring rows.

   With FORMULA, `x` has yet to be computed. The first pass over a row does so, and stores it for all later readers. */

#include "formula.cl"

#ifdef FORMULA
#define ROW_INPUT global real
INLINE float stored(float value, global real *x, int at) {
#ifdef HALF
  value = within_half(value);
#endif
  write_real(x, at, value);
  return value;
}
#define FIRST_READ(i) stored(evaluated(place.row * length + (i), FORMULA_ARGUMENTS).s0, x, at.s0 + (i) * x_step)
#else
#define ROW_INPUT global const real
#define FIRST_READ(i) read_real(x, at.s0 + (i) * x_step)
#endif

enum { SUM, PRODUCT, HIGHEST, LOWEST };

#define ROW_PARAMETERS \
  int count, int length, int team, int8 sizes, ROW_INPUT *x, int x_at, int8 x_strides, int x_step, \
  int y_at, int8 y_strides, FORMULA_PARAMETERS
#define ROW_KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define EACH(i) for (int i = place.member; i < place.length; i += team)
#define FAN 16

typedef struct {
  int row, length; /* an item beyond the last row has no elements, but must still reach the barriers */
  int member;      /* in the team */
  int leader, gap; /* the team's first item, and the distance to the next */
} Place;

INLINE Place place_of(int count, int length, int team, int x_step) {
  const int item = get_local_id(0), teams = GROUP / team;
  const int own = x_step == 1 ? item / team : item % teams, row = get_group_id(0) * teams + own;
  const Place place = {min(row, count - 1), row < count ? length : 0, x_step == 1 ? item % team : item / teams,
                       x_step == 1 ? own * team : own, x_step == 1 ? 1 : teams};
  return place;
}

INLINE float joined(int kind, float a, float b) {
  return kind == SUM ? a + b : kind == PRODUCT ? a * b : kind == HIGHEST ? higher(a, b) : lower(a, b);
}

INLINE float neutral(int kind) { return kind == SUM ? 0.0f : kind == PRODUCT ? 1.0f : kind == HIGHEST ? -INFINITY : INFINITY; }

/* Gives each member its team's result, in two rounds of at most FAN values. `shared` has 2 * GROUP floats. */
INLINE float over_team(int kind, float value, Place place, int team, local float *shared) {
  local float *const first = shared + place.leader, *const second = first + GROUP;
  first[place.member * place.gap] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (place.member < FAN) {
    for (int i = place.member + FAN; i < team; i += FAN) value = joined(kind, value, first[i * place.gap]);
    second[place.member * place.gap] = value;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  value = second[0];
  for (int i = 1; i < min(team, FAN); i++) value = joined(kind, value, second[i * place.gap]);
  return value;
}

ROW_KERNEL reduce(ROW_PARAMETERS, global real *y, int kind, int average) {
  local float shared[2 * GROUP];
  const Place place = place_of(count, length, team, x_step);
  const int4 at = locate(place.row, sizes, x_strides, y_strides, 0, 0) + (int4)(x_at, y_at, 0, 0);
  float value = neutral(kind);
  EACH(i) value = joined(kind, value, FIRST_READ(i));
  value = over_team(kind, value, place, team, shared);
  if (place.member == 0 && place.length) write_real(y, at.s1, average ? value * (1.0f / length) : value);
}

/* The position of the first extreme, or of the first NaN. Positions are compared as floats, so a row has at most 2^24. */
ROW_KERNEL find_extreme(ROW_PARAMETERS, global int *y, int kind) {
  local float shared[2 * GROUP];
  const Place place = place_of(count, length, team, x_step);
  const int4 at = locate(place.row, sizes, x_strides, y_strides, 0, 0) + (int4)(x_at, y_at, 0, 0);
  float extreme = neutral(kind), position = INFINITY;
  EACH(i) extreme = joined(kind, extreme, read_real(x, at.s0 + i * x_step));
  extreme = over_team(kind, extreme, place, team, shared);
  EACH(i) {
    const float value = read_real(x, at.s0 + i * x_step);
    if (value == extreme || value != value) position = min(position, (float)i);
  }
  position = over_team(LOWEST, position, place, team, shared);
  if (place.member == 0 && place.length) y[at.s1] = position;
}

/* y = softmax(x * factor + mask). With `zero_nans`, a row that is wholly masked gives zeros. */
ROW_KERNEL softmax(ROW_PARAMETERS, global real *y, int y_step, float factor, int zero_nans,
                   global const real *mask, int mask_at, int8 mask_strides, int mask_step) {
  local float shared[2 * GROUP];
  const Place place = place_of(count, length, team, x_step);
  const int4 at = locate(place.row, sizes, x_strides, y_strides, mask_strides, 0) + (int4)(x_at, y_at, mask_at, 0);
#define SCORE_OF(element, i) fma(element, factor, mask ? read_real(mask, at.s2 + i * mask_step) : 0.0f)
#define SCORE(i) SCORE_OF(read_real(x, at.s0 + i * x_step), i)
  float top = -INFINITY, total = 0.0f;
  EACH(i) top = fmax(top, SCORE_OF(FIRST_READ(i), i));
  top = over_team(HIGHEST, top, place, team, shared);
  EACH(i) total += exp(SCORE(i) - top);
  const float share = 1.0f / over_team(SUM, total, place, team, shared);
  EACH(i) {
    const float weight = exp(SCORE(i) - top) * share;
    write_real(y, at.s1 + i * y_step, zero_nans && weight != weight ? 0.0f : weight);
  }
}

/* Declares the `mean` and the `variance` of a row, from element i at its first reading and again, and from the
   variance that lies within that element. */
#define MOMENTS(first, again, within, uncentred)                                            \
  float sum = 0.0f, squares = 0.0f;                                                         \
  EACH(i) sum += first;                                                                     \
  const float mean = over_team(SUM, (uncentred) ? 0.0f : sum, place, team, shared) / length; \
  EACH(i) {                                                                                 \
    const float centred = again - mean;                                                     \
    squares += centred * centred + within;                                                  \
  }                                                                                         \
  const float variance = over_team(SUM, squares, place, team, shared) / length

/* y = (x - mean) / sqrt(variance + epsilon) * gamma + beta. With `rms`, the mean counts as zero.
   `affine` holds gamma and then beta, each in whole vec4s. */
ROW_KERNEL standardize(ROW_PARAMETERS, global real *y, int y_step, int rms, float epsilon, global const float *affine) {
  local float shared[2 * GROUP];
  const Place place = place_of(count, length, team, x_step);
  const int4 at = locate(place.row, sizes, x_strides, y_strides, 0, 0) + (int4)(x_at, y_at, 0, 0);
  MOMENTS(FIRST_READ(i), read_real(x, at.s0 + i * x_step), 0.0f, rms);
  const float factor = rsqrt(variance + epsilon);
  EACH(i) {
    const float value = (read_real(x, at.s0 + i * x_step) - mean) * factor;
    write_real(y, at.s1 + i * y_step, affine ? value * affine[i] + affine[((length + 3) & ~3) + i] : value);
  }
}

/* The two steps to the moments of rows that are too few to fill a device, or that no one stride runs through.
   The first leaves a mean and a variance for each piece of a row. */
ROW_KERNEL moments(ROW_PARAMETERS, global float *y) {
  local float shared[2 * GROUP];
  const Place place = place_of(count, length, team, x_step);
  const int4 at = locate(place.row, sizes, x_strides, y_strides, 0, 0) + (int4)(x_at, y_at, 0, 0);
  MOMENTS(FIRST_READ(i), read_real(x, at.s0 + i * x_step), 0.0f, false);
  if (place.member == 0 && place.length) {
    y[at.s1] = mean;
    y[at.s1 + 1] = variance;
  }
}

/* The second joins the `pieces` of each row, which are of one size, to its mean and 1 / sqrt(variance + epsilon). */
ROW_KERNEL join_moments(int count, int length, int team, global const float *pieces, global float *y, float epsilon) {
  local float shared[2 * GROUP];
  const Place place = place_of(count, length, team, 1);
  const int at = 2 * place.row * length;
  MOMENTS(pieces[at + 2 * i], pieces[at + 2 * i], pieces[at + 2 * i + 1], false);
  if (place.member == 0 && place.length) {
    y[2 * place.row] = mean;
    y[2 * place.row + 1] = rsqrt(variance + epsilon);
  }
}
