/* All that the engine asks of the operating system: Linux, Android, macOS, iOS or Windows. It keeps no state. */
#pragma once

#include <stdatomic.h>

#include "../kernel.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

typedef struct {
  void (*function)(void *);
  void *argument;
#if defined(_WIN32)
  void *handle;
#else
  pthread_t handle;
#endif
} system_thread;

/* Returns false if the system refuses. The new thread leaves signals to the application's threads. */
bool thread_start(system_thread *thread, void function(void *), void *argument);
void thread_join(system_thread *thread);
void thread_yield(void);

/* Where threads sleep until a number changes. */
typedef struct {
#if defined(_WIN32)
  void *mutex, *condition; /* an SRWLOCK and a CONDITION_VARIABLE, without the macros of windows.h */
#else
  pthread_mutex_t mutex;
  pthread_cond_t condition;
#endif
} wait_queue;

void queue_init(wait_queue *queue);
void queue_destroy(wait_queue *queue);
/* Returns once `number` is not `seen`. Whoever changes it then calls `queue_wake`. */
void queue_wait(wait_queue *queue, _Atomic uint64_t *number, uint64_t seen);
void queue_wake(wait_queue *queue);

/* The calling thread's core, or -1. `leave_core` moves the thread if it is on that one. */
int current_core(void);
void leave_core(int core);

/* Never 0. It changes in a forked child. */
isize process_id(void);
double seconds_now(void);

/* Gives NULL when out of memory. */
void *aligned_allocate(isize alignment, isize bytes);
void aligned_free(void *memory);

/* Asks that memory which starts on a huge page be kept in such pages. They spare the address translation. */
#define HUGE_PAGE (2 << 20)
void prefer_huge_pages(void *memory, isize bytes);

/* One core's data cache of level 1 or 2 in bytes, or 0 if the system does not say. */
isize cache_size(int level);

/* Each implies those that its kernels also need: CPU_AVX2 includes FMA, and CPU_I8MM includes CPU_DOT. */
enum {
  CPU_AVX2 = 1 << 0,
  CPU_AVX_VNNI = 1 << 1,
  CPU_AVX512 = 1 << 2, /* F, BW, DQ and VL */
  CPU_AVX512_VNNI = 1 << 3,
  CPU_BFLOAT16 = 1 << 4,
  CPU_NEON = 1 << 5,
  CPU_DOT = 1 << 6,
  CPU_FLOAT16 = 1 << 7,
  CPU_I8MM = 1 << 8,
  CPU_SPARE_ADDERS = 1 << 9, /* AVX-512 has as many adders again as multipliers, as in Zen 4 and 5 */
};

/* What both the processor and the system support. Asking is slow in a virtual machine. */
unsigned processor_features(void);
