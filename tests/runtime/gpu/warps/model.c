/* Work-groups of warps on the host, with the instructions of ptx.cl as NVIDIA's manual describes them.

   Each item is a coroutine. The model is as unkind as a device may be: a warp runs alone from one barrier to the next,
   local memory starts as NaNs, and the target of a copy holds NaNs until the copy is awaited. */

#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MOST_ITEMS = 512, MOST_COPIES = 256, STACK = 64 << 10 };

typedef struct {
  __fp16 *to, cells[8];
  int size, batch;
} Copy;

typedef struct {
  ucontext_t context;
  enum { RUNNING, AT_BARRIER, DONE } state;
  Copy copies[MOST_COPIES];
  int sent, arrived, batches;
  int meetings;
  uint32_t offers[2][6]; /* taken in turn, since a lane goes on before the next has read */
  char stack[STACK];
} Item;

static Item items[MOST_ITEMS];
static ucontext_t scheduler;
static int current, group[3], faults;
static const void *given;
static _Alignas(16) char memory[1 << 17];

void call_kernel(const void *arguments);

int model_item(void) { return current; }
int model_group(int axis) { return group[axis]; }
void *model_memory(void) { return memory; }

static void pause_as(int state) {
  items[current].state = state;
  swapcontext(&items[current].context, &scheduler);
}

void model_barrier(void) { pause_as(AT_BARRIER); }

/* Offer some words to the warp, and wait until all its lanes have. */
static void meet(const void *words, int count) {
  memcpy(items[current].offers[++items[current].meetings % 2], words, 4 * count);
  pause_as(RUNNING);
}

static const void *offer(int lane, int word) {
  return items[current / WARP * WARP + lane].offers[items[current].meetings % 2] + word;
}

void model_copy(__fp16 *to, const __fp16 *from, int count, int size) {
  Item *const item = items + current;
  faults += ((uintptr_t)to | (uintptr_t)from) % (2 * size) || count < 0 || count > size;
  Copy *const copy = item->copies + item->sent++ % MOST_COPIES;
  *copy = (Copy){.to = to, .size = size, .batch = item->batches};
  for (int i = 0; i < size && i < count; i++) copy->cells[i] = from[i];
  memset(to, 0xff, 2 * size);
}

void model_commit(void) { items[current].batches++; }

void model_await(int pending) {
  for (Item *const item = items + current; item->arrived < item->sent; item->arrived++) {
    const Copy *const copy = item->copies + item->arrived % MOST_COPIES;
    if (copy->batch >= item->batches - pending) break;
    memcpy(copy->to, copy->cells, 2 * copy->size);
  }
}

void model_load(__fp16 *matrices, const __fp16 *row, int transposed) {
  faults += (uintptr_t)row % 16 != 0;
  meet(row, 4);
  for (int i = 0; i < 8; i++) {
    const int down = current % WARP / 4, across = current % 4 * 2 + i % 2;
    matrices[i] = ((const __fp16 *)offer(i / 2 * 8 + (transposed ? across : down), 0))[transposed ? down : across];
  }
}

/* `factors` has four words of x, and two of w. */
void model_multiply(float *sums, const uint32_t *factors) {
  meet(factors, 6);
  for (int i = 0; i < 4; i++) {
    const int row = current % WARP / 4, column = current % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++) {
      const __fp16 *const x = offer(4 * row + k % 8 / 2, k / 8 * 2 + i / 2), *const w = offer(4 * column + k % 8 / 2, 4 + k / 8);
      sums[i] += x[k % 2] * w[k % 2];
    }
  }
}

float model_shuffle(float value, int bits) {
  meet(&value, 1);
  return *(const float *)offer(current % WARP ^ bits, 0);
}

float model_read(const __fp16 *cell) { return *cell; }
void model_write(__fp16 *cell, float value) { *cell = value; }

static void run_item(void) {
  call_kernel(given);
  pause_as(DONE);
}

static void run_warp(int first) {
  do {
    for (current = first; current < first + WARP; current++) {
      swapcontext(&scheduler, &items[current].context);
      faults += items[current].state != items[first].state;
    }
  } while (!faults && items[first].state == RUNNING);
}

static void run_group(int size) {
  memset(memory, 0xff, sizeof memory);
  for (Item *item = items; item < items + size; item++) {
    item->sent = item->arrived = item->batches = item->meetings = 0;
    getcontext(&item->context);
    item->context.uc_stack = (stack_t){.ss_sp = item->stack, .ss_size = STACK};
    makecontext(&item->context, run_item, 0);
  }
  do {
    for (int first = 0; first < size && !faults; first += WARP) {
      run_warp(first);
      faults += items[first].state != items[0].state;
    }
  } while (!faults && items[0].state != DONE);
}

/* Gives the number of faults: addresses that are not aligned, and items that part ways where they must meet. */
int launch(const void *arguments, int size, int down, int across, int deep) {
  given = arguments, faults = 0;
  for (group[2] = 0; group[2] < deep; group[2]++)
    for (group[1] = 0; group[1] < across; group[1]++)
      for (group[0] = 0; group[0] < down && !faults; group[0]++) run_group(size);
  return faults;
}
