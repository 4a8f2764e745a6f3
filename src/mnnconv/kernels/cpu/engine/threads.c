/* Each thread is dealt a contiguous range of a job's tasks, so that from layer to layer it tends to meet data in its
   own cache. It works from the front of that range, then takes from the back of the others'.

   A job is over when its tasks are done, not when all threads have reported, so a thread that is asleep or has lost
   its core delays nobody. A thread reads the job only after it has claimed a task, which keeps the job from ending. */
#define _GNU_SOURCE
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "processor.h"

/* Long enough to bridge a layer that is not shared, or the gap between two runs in a loop. */
#define SPIN_SECONDS 1e-3
#define SPINS_PER_YIELD 256
/* Processors fetch cache lines in pairs. */
#define APART (2 * CACHE_LINE)

typedef struct {
  _Alignas(APART) _Atomic uint64_t tasks; /* those unclaimed: first << 32 | end */
  thread_pool *pool;
  pthread_t thread;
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
  pid_t process; /* where the threads run; 0 before they start */
  isize running;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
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
  for (const double start = seconds_now(); seconds_now() - start < SPIN_SECONDS; sched_yield())
    for (int i = 0; i < SPINS_PER_YIELD; i++) {
      if (atomic_load(&pool->epoch) != seen) return;
      spin_hint();
    }
  pthread_mutex_lock(&pool->mutex);
  atomic_fetch_add(&pool->sleepers, 1);
  while (atomic_load(&pool->epoch) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
  atomic_fetch_sub(&pool->sleepers, 1);
  pthread_mutex_unlock(&pool->mutex);
}

static void announce(thread_pool *pool) {
  atomic_fetch_add(&pool->epoch, 1);
  if (!atomic_load(&pool->sleepers)) return;
  pthread_mutex_lock(&pool->mutex);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->mutex);
}

#if defined(__linux__)
static int current_core(void) { return sched_getcpu(); }

/* On a busy machine Linux may wake a thread on the core of its waker, and leave the two taking turns there. */
static void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static int current_core(void) { return -1; }
static void leave_core(int core) { (void)core; }
#endif

static void *serve(void *argument) {
  member *self = argument;
  thread_pool *pool = self->pool;
  set_float_mode(float_mode() | FLUSH_DENORMALS);
  for (;;) {
    const uint64_t seen = atomic_load(&pool->epoch);
    if (atomic_load(&pool->stopping)) return NULL;
    leave_core(atomic_load_explicit(&pool->caller_core, memory_order_relaxed));
    work(pool, self - pool->members);
    await_job(pool, seen);
  }
}

/* If the system refuses a thread, the others take its tasks. Signals are left to the application's threads. */
static void start(thread_pool *pool) {
  pool->process = getpid();
  pool->taken = false;
  atomic_store(&pool->sleepers, 0);
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  for (isize i = 0; i < pool->size; i++) {
    atomic_store(&pool->members[i].tasks, 0);
    pool->members[i].pool = pool;
  }
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->running = 1; pool->running < pool->size; pool->running++) {
    member *next = &pool->members[pool->running];
    if (pthread_create(&next->thread, NULL, serve, next)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

thread_pool *pool_create(isize size) {
  const size_t bytes = sizeof(thread_pool) + (size_t)size * sizeof(member);
  void *memory;
  if (posix_memalign(&memory, APART, bytes)) return NULL;
  thread_pool *pool = memset(memory, 0, bytes);
  pool->size = size;
  pool->caller_core = -1;
  return pool;
}

void pool_destroy(thread_pool *pool) {
  if (pool->process == getpid()) {
    atomic_store(&pool->stopping, true);
    announce(pool);
    for (isize i = 1; i < pool->running; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
  }
  free(pool);
}

bool pool_acquire(thread_pool *pool) {
  if (pool->size == 1) return false;
  if (pool->process != getpid()) start(pool);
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
    else sched_yield();
  }
}
