/* Each thread is dealt a contiguous range of a job's tasks, so that from layer to layer it tends to meet data in its
   own cache. It works from the front of that range, then takes from the back of the others'.

   A job is over when its tasks are done, not when all threads have reported, so a thread that is asleep or has lost
   its core delays nobody. A thread reads the job only after it has claimed a task, which keeps the job from ending. */
#include "threads.h"

#include <string.h>

#include "processor.h"
#include "system.h"

/* Long enough to bridge a layer that is not shared, or the gap between two runs in a loop. */
#define SPIN_SECONDS 1e-3
#define SPINS_PER_YIELD 256
/* Processors fetch cache lines in pairs. */
#define APART (2 * CACHE_LINE)

typedef struct {
  _Alignas(APART) _Atomic uint64_t tasks; /* those unclaimed: first << 32 | end */
  thread_pool *pool;
  system_thread thread;
} member;

struct thread_pool {
  _Alignas(APART) _Atomic uint64_t epoch; /* changes with each job */
  task_function *function;
  void *job;
  isize size;
  _Atomic int caller_core;
  _Alignas(APART) _Atomic isize unfinished;
  _Alignas(APART) _Atomic int sleepers;
  _Atomic bool stopping;
  bool taken;
  isize process; /* where the threads run; 0 before they start */
  isize running;
  wait_queue queue;
  member members[];
};

/* Gives -1 if the range is empty. */
static isize claim(member *owner, bool front) {
  uint64_t range = atomic_load(&owner->tasks);
  for (;;) {
    const uint32_t first = (uint32_t)(range >> 32), end = (uint32_t)range;
    if (first == end) return -1;
    if (atomic_compare_exchange_weak(&owner->tasks, &range, front ? range + (1ull << 32) : range - 1))
      return front ? first : end - 1;
  }
}

static void work(thread_pool *pool, isize thread) {
  isize done = 0;
  for (isize i = 0; i < pool->size; i++) {
    member *owner = &pool->members[(thread + i) % pool->size];
    for (isize task; (task = claim(owner, i == 0)) >= 0; done++) pool->function(pool->job, task, thread);
  }
  if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void await_job(thread_pool *pool, uint64_t seen) {
  for (const double start = seconds_now(); seconds_now() - start < SPIN_SECONDS; thread_yield())
    for (int i = 0; i < SPINS_PER_YIELD; i++) {
      if (atomic_load(&pool->epoch) != seen) return;
      spin_hint();
    }
  atomic_fetch_add(&pool->sleepers, 1);
  queue_wait(&pool->queue, &pool->epoch, seen);
  atomic_fetch_sub(&pool->sleepers, 1);
}

static void announce(thread_pool *pool) {
  atomic_fetch_add(&pool->epoch, 1);
  if (atomic_load(&pool->sleepers)) queue_wake(&pool->queue);
}

static void serve(void *argument) {
  member *self = argument;
  thread_pool *pool = self->pool;
  set_float_mode(float_mode() | FLUSH_DENORMALS);
  for (;;) {
    const uint64_t seen = atomic_load(&pool->epoch);
    if (atomic_load(&pool->stopping)) return;
    leave_core(atomic_load_explicit(&pool->caller_core, memory_order_relaxed));
    work(pool, self - pool->members);
    await_job(pool, seen);
  }
}

/* If the system refuses a thread, the others take its tasks. */
static void start(thread_pool *pool) {
  pool->process = process_id();
  pool->taken = false;
  atomic_store(&pool->sleepers, 0);
  queue_init(&pool->queue);
  for (isize i = 0; i < pool->size; i++) {
    atomic_store(&pool->members[i].tasks, 0);
    pool->members[i].pool = pool;
  }
  for (pool->running = 1; pool->running < pool->size; pool->running++) {
    member *next = &pool->members[pool->running];
    if (!thread_start(&next->thread, serve, next)) break;
  }
}

thread_pool *pool_create(isize size) {
  const size_t bytes = sizeof(thread_pool) + (size_t)size * sizeof(member);
  thread_pool *pool = aligned_allocate(APART, (isize)bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->size = size;
  pool->caller_core = -1;
  return pool;
}

void pool_destroy(thread_pool *pool) {
  if (pool->process == process_id()) {
    atomic_store(&pool->stopping, true);
    announce(pool);
    for (isize i = 1; i < pool->running; i++) thread_join(&pool->members[i].thread);
    queue_destroy(&pool->queue);
  }
  aligned_free(pool);
}

bool pool_acquire(thread_pool *pool) {
  if (pool->size == 1) return false;
  if (pool->process != process_id()) start(pool);
  if (pool->taken) return false;
  return pool->taken = true;
}

void pool_release(thread_pool *pool) { pool->taken = false; }

void pool_run(thread_pool *pool, task_function *function, void *job, isize count) {
  pool->function = function;
  pool->job = job;
  atomic_store_explicit(&pool->caller_core, current_core(), memory_order_relaxed);
  atomic_store(&pool->unfinished, count);
  for (isize i = 0; i < pool->size; i++) {
    const uint64_t first = (uint64_t)ceil_div(count * i, pool->size);
    const uint64_t end = (uint64_t)ceil_div(count * (i + 1), pool->size);
    atomic_store(&pool->members[i].tasks, first << 32 | end);
  }
  announce(pool);
  work(pool, 0);
  for (isize spins = 1; atomic_load(&pool->unfinished); spins++) {
    if (spins % SPINS_PER_YIELD) spin_hint();
    else thread_yield();
  }
}
