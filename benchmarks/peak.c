/* Prints the GFLOP/s of independent fused multiply-adds in the widest registers of the processor it is compiled for. */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, SUMS = 24 };
#else
enum { LANES = 4, SUMS = 12 };
#endif
enum { STEPS = 2000000, ROUNDS = 40 };

typedef float vector __attribute__((vector_size(4 * LANES)));

static volatile float unknown = 0.5f; /* keeps the compiler from working out the sums, or dropping them */

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(void) {
  double best = 0;
  for (int round = 0; round < ROUNDS; round++) {
    const double start = now();
    const vector factor = unknown - (vector){0};
    vector sums[SUMS];
    for (int i = 0; i < SUMS; i++) sums[i] = factor * unknown;
    for (int step = 0; step < STEPS; step++)
      _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
    for (int i = 0; i < SUMS; i++) unknown = sums[i][LANES - 1] / 2;
    const double speed = 2e-9 * LANES * SUMS * STEPS / (now() - start);
    best = speed > best ? speed : best;
  }
  printf("%f\n", best);
}
