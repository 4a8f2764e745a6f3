#include "program.h"

#include <string.h>

#include "processor.h"
#include "system.h"

typedef struct {
  _Alignas(CACHE_LINE) worker state;
} padded_worker;

typedef struct {
  const command *what;
  padded_worker *workers;
  _Alignas(CACHE_LINE) char arguments[MAX_ARGUMENT_BYTES];
} job;

static void run_task(void *context, isize task, isize thread) {
  job *j = context;
  const command *c = j->what;
  c->run(j->arguments, c->items * task / c->tasks, c->items * (task + 1) / c->tasks, &j->workers[thread].state);
}

static bool run_command(job *j, char *const *buffers, thread_pool *pool, isize threads) {
  const command *c = j->what;
  memcpy(j->arguments, c->arguments, (size_t)c->argument_bytes);
  for (const relocation *r = c->relocations; r < c->relocations + c->relocation_count; r++) {
    const char *pointer = buffers[r->buffer] + r->offset;
    memcpy(j->arguments + r->position, &pointer, sizeof pointer);
  }
  if (!pool || c->tasks == 1) threads = 1;
  for (isize t = 0; t < threads; t++)
    j->workers[t].state = (worker){.scratch = buffers[0] + c->scratch_offset + t * c->scratch_bytes, .memo = -1};

  if (threads == 1) c->run(j->arguments, 0, c->items, &j->workers[0].state);
  else pool_run(pool, run_task, j, c->tasks);

  for (isize t = 0; t < threads; t++)
    if (j->workers[t].state.fault) return false;
  return true;
}

isize run_commands(const command *commands, isize count, char *const *buffers, thread_pool *pool, isize threads,
                   double *seconds) {
  padded_worker workers[threads];
  job j;
  j.workers = workers;
  const uint64_t mode = float_mode();
  set_float_mode(mode | FLUSH_DENORMALS);
  isize failed = -1;
  for (isize i = 0; i < count && failed < 0; i++) {
    const double start = seconds ? seconds_now() : 0;
    j.what = &commands[i];
    if (!run_command(&j, buffers, pool, threads)) failed = i;
    if (seconds) seconds[i] = seconds_now() - start;
  }
  set_float_mode(mode);
  return failed;
}
