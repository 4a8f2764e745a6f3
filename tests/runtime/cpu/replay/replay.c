/* Runs the commands that ../remote.py sends on standard input, and sends their buffers back.

   Each buffer, and each command's scratch, is a heap block of exactly its size that starts out full of NaNs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#endif

#include "engine/encoded.h"
#include "engine/sets.h"

#define NAME_BYTES 32

static void receive(void *data, isize bytes) {
  if (bytes && fread(data, (size_t)bytes, 1, stdin) != 1) exit(0);
}

static isize receive_number(void) {
  isize number;
  receive(&number, sizeof number);
  return number;
}

static void *allocate(isize bytes) { return memset(malloc((size_t)imax(bytes, 1)), 0xff, (size_t)bytes); }

static const declaration *receive_kernel(void) {
  char set_name[NAME_BYTES], name[NAME_BYTES];
  receive(set_name, NAME_BYTES);
  receive(name, NAME_BYTES);
  kernel_set set;
  for (isize i = 0; find_kernel_set(i, &set); i++)
    for (const declaration *const *entry = set.table; *entry; entry++)
      if (set.usable && !strcmp(set.name, set_name) && !strcmp((*entry)->name, name)) return *entry;
  fprintf(stderr, "no usable kernel %s in %s\n", name, set_name);
  exit(1);
}

/* Gives whether the command met a fault. With `skip` it is only read. */
static bool serve_command(char **buffers, thread_pool *pool, isize threads, bool skip) {
  const declaration *kernel = receive_kernel();
  const isize bytes = receive_number();
  size_t *words = allocate(bytes);
  receive(words, bytes);
  command c;
  decode_command(words, &kernel, &c);
  buffers[0] = allocate(c.scratch_bytes * (c.tasks > 1 ? threads : 1));
  const bool fault = !skip && run_commands(&c, 1, buffers, pool, threads, NULL) >= 0;
  free(buffers[0]);
  free(words);
  return fault;
}

static int list_usable_sets(void) {
  kernel_set set;
  for (isize i = 0; find_kernel_set(i, &set); i++)
    if (set.usable) puts(set.name);
  return 0;
}

static void serve_request(thread_pool *pool, isize threads) {
  const isize count = receive_number();
  char *buffers[count + 1];
  isize shared[count + 1]; /* the bytes that come with the request and go back with the reply */
  for (isize i = 1; i <= count; i++) {
    buffers[i] = allocate(receive_number());
    receive(buffers[i], shared[i] = receive_number());
  }
  isize failed = -1;
  for (isize i = 0, commands = receive_number(); i < commands; i++)
    if (serve_command(buffers, pool, threads, failed >= 0)) failed = i;
  fwrite(&failed, sizeof failed, 1, stdout);
  for (isize i = 1; i <= count; i++) {
    fwrite(buffers[i], 1, (size_t)shared[i], stdout);
    free(buffers[i]);
  }
  fflush(stdout);
}

int main(int argc, char **argv) {
#if defined(_WIN32)
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  if (argc > 1 && !strcmp(argv[1], "--list")) return list_usable_sets();
  for (;;) {
    const isize threads = receive_number();
    thread_pool *pool = pool_create(threads);
    serve_request(pool_acquire(pool) ? pool : NULL, threads);
    pool_destroy(pool);
  }
}
