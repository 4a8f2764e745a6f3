/* Runs a list of commands. The list is never changed, so any number of threads may run it, each on its own buffers. */
#pragma once

#include "threads.h"

#define MAX_ARGUMENT_BYTES 2048

/* The pointer at byte `position` of a command's arguments is `offset` bytes into one of the run's buffers. */
typedef struct {
  isize position, buffer, offset;
} relocation;

typedef struct {
  kernel_function *run;
  const void *arguments;
  isize argument_bytes;
  const relocation *relocations;
  isize relocation_count;
  isize items;
  isize tasks; /* how many pieces the items are cut into, where threads share them */
  isize scratch_offset, scratch_bytes; /* thread t's scratch is at scratch_offset + t * scratch_bytes of buffer 0 */
} command;

/* Gives the index of the command that met a fault, or -1. `pool` is acquired and has `threads` threads, or is NULL.
   `seconds`, unless NULL, receives the time of each command. Denormals are flushed to zero until it returns. */
isize run_commands(const command *commands, isize count, char *const *buffers, thread_pool *pool, isize threads,
                   double *seconds);
