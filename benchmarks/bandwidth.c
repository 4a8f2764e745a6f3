/* Prints the GB/s at which argv[1] threads together read a buffer that no cache holds: the best of several ways. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 29, HUGE_PAGE = 1 << 21, MAX_STREAMS = 8, AHEAD = 64, ROUNDS = 3 };

typedef long line __attribute__((vector_size(64)));

typedef struct {
  pthread_t thread;
  const line *data;
  long lines, streams, prefetches;
  volatile long result; /* keeps the compiler from dropping the reads */
} share;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void *read_share(void *argument) {
  share *s = argument;
  const long length = s->lines / s->streams;
  line sum = {0};
  for (long i = 0; i < length; i++)
    for (long stream = 0; stream < s->streams; stream++) {
      if (s->prefetches) __builtin_prefetch(s->data + stream * length + i + AHEAD, 0, 2);
      sum ^= s->data[stream * length + i];
    }
  for (int i = 0; i < 8; i++) s->result ^= sum[i];
  return NULL;
}

int main(int argc, char **argv) {
  const int threads = atoi(argv[1]);
  line *data = aligned_alloc(HUGE_PAGE, BYTES + HUGE_PAGE);
#if defined(MADV_HUGEPAGE)
  madvise(data, BYTES, MADV_HUGEPAGE);
#endif
  memset(data, 1, BYTES);
  share shares[threads];
  const long lines = BYTES / sizeof(line) / threads;
  double best = 0;
  for (int round = 0; round < 2 * ROUNDS; round++)
    for (int streams = 1; streams <= MAX_STREAMS; streams *= 2) {
      const double start = now();
      for (int t = 0; t < threads; t++) {
        shares[t] = (share){.data = data + t * lines, .lines = lines, .streams = streams, .prefetches = round % 2};
        pthread_create(&shares[t].thread, NULL, read_share, &shares[t]);
      }
      for (int t = 0; t < threads; t++) pthread_join(shares[t].thread, NULL);
      const double speed = 1e-9 * BYTES / (now() - start);
      best = speed > best ? speed : best;
    }
  printf("%f\n", best);
}
