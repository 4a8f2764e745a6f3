#define _GNU_SOURCE
#include "system.h"

#include <stdlib.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

static unsigned __stdcall enter(void *argument) {
  const system_thread *thread = argument;
  thread->function(thread->argument);
  return 0;
}

bool thread_start(system_thread *thread, void function(void *), void *argument) {
  *thread = (system_thread){.function = function, .argument = argument};
  thread->handle = (void *)_beginthreadex(NULL, 0, enter, thread, 0, NULL);
  return thread->handle;
}

void thread_join(system_thread *thread) {
  WaitForSingleObject(thread->handle, INFINITE);
  CloseHandle(thread->handle);
}

void thread_yield(void) { SwitchToThread(); }

void queue_init(wait_queue *queue) {
  InitializeSRWLock((SRWLOCK *)&queue->mutex);
  InitializeConditionVariable((CONDITION_VARIABLE *)&queue->condition);
}

void queue_destroy(wait_queue *queue) { (void)queue; }
static void lock(wait_queue *queue) { AcquireSRWLockExclusive((SRWLOCK *)&queue->mutex); }
static void unlock(wait_queue *queue) { ReleaseSRWLockExclusive((SRWLOCK *)&queue->mutex); }
static void broadcast(wait_queue *queue) { WakeAllConditionVariable((CONDITION_VARIABLE *)&queue->condition); }
static void await_broadcast(wait_queue *queue) {
  SleepConditionVariableSRW((CONDITION_VARIABLE *)&queue->condition, (SRWLOCK *)&queue->mutex, INFINITE, 0);
}

isize process_id(void) { return GetCurrentProcessId(); }

double seconds_now(void) {
  LARGE_INTEGER ticks, frequency;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&frequency);
  return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

void *aligned_allocate(isize alignment, isize bytes) { return _aligned_malloc((size_t)bytes, (size_t)alignment); }
void aligned_free(void *memory) { _aligned_free(memory); }

isize cache_size(int level) {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(NULL, &bytes);
  SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = malloc(bytes);
  isize size = 0;
  if (parts && GetLogicalProcessorInformation(parts, &bytes))
    for (size_t i = 0; i < bytes / sizeof *parts && !size; i++) {
      const CACHE_DESCRIPTOR *cache = &parts[i].Cache;
      if (parts[i].Relationship == RelationCache && cache->Level == level && cache->Type != CacheInstruction)
        size = cache->Size;
    }
  free(parts);
  return size;
}

#else
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

static void *enter(void *argument) {
  const system_thread *thread = argument;
  thread->function(thread->argument);
  return NULL;
}

bool thread_start(system_thread *thread, void function(void *), void *argument) {
  *thread = (system_thread){.function = function, .argument = argument};
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int error = pthread_create(&thread->handle, NULL, enter, thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return !error;
}

void thread_join(system_thread *thread) { pthread_join(thread->handle, NULL); }
void thread_yield(void) { sched_yield(); }

void queue_init(wait_queue *queue) {
  pthread_mutex_init(&queue->mutex, NULL);
  pthread_cond_init(&queue->condition, NULL);
}

void queue_destroy(wait_queue *queue) {
  pthread_cond_destroy(&queue->condition);
  pthread_mutex_destroy(&queue->mutex);
}

static void lock(wait_queue *queue) { pthread_mutex_lock(&queue->mutex); }
static void unlock(wait_queue *queue) { pthread_mutex_unlock(&queue->mutex); }
static void broadcast(wait_queue *queue) { pthread_cond_broadcast(&queue->condition); }
static void await_broadcast(wait_queue *queue) { pthread_cond_wait(&queue->condition, &queue->mutex); }

isize process_id(void) { return getpid(); }

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void *aligned_allocate(isize alignment, isize bytes) {
  void *memory;
  return posix_memalign(&memory, (size_t)alignment, (size_t)bytes) ? NULL : memory;
}

void aligned_free(void *memory) { free(memory); }

#if defined(__APPLE__)
#include <sys/sysctl.h>

/* A value of 32 or 64 bits, or 0 if there is none of this name. */
static isize sysctl_number(const char *name) {
  int64_t value = 0;
  size_t length = sizeof value;
  return sysctlbyname(name, &value, &length, NULL, 0) ? 0 : value;
}

isize cache_size(int level) { return sysctl_number(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize"); }
#elif defined(_SC_LEVEL2_CACHE_SIZE)
isize cache_size(int level) { return imax(0, sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE)); }
#else
isize cache_size(int level) { return (void)level, 0; }
#endif
#endif

void queue_wait(wait_queue *queue, _Atomic uint64_t *number, uint64_t seen) {
  lock(queue);
  while (atomic_load(number) == seen) await_broadcast(queue);
  unlock(queue);
}

void queue_wake(wait_queue *queue) {
  lock(queue);
  broadcast(queue);
  unlock(queue);
}

#if defined(__linux__)
#include <sys/mman.h>

void prefer_huge_pages(void *memory, isize bytes) { madvise(memory, (size_t)bytes, MADV_HUGEPAGE); }
int current_core(void) { return sched_getcpu(); }

/* On a busy machine Linux may wake a thread on the core of its waker, and leave the two taking turns there. */
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
void prefer_huge_pages(void *memory, isize bytes) { (void)memory, (void)bytes; }
int current_core(void) { return -1; }
void leave_core(int core) { (void)core; }
#endif

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

/* It asks the processor itself: `__builtin_cpu_supports` needs a library that some linkers lack, and in most compilers
   does not know the newer features. */
unsigned processor_features(void) {
  enum { EAX, EBX, ECX, EDX };
  enum { AVX_REGISTERS = 0x06, AVX512_REGISTERS = 0xe0 }; /* in XCR0, if the system saves them */
  enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };       /* in EAX of leaf 7, subleaf 1 */
  unsigned maker[4] = {0}, basic[4] = {0}, extended[4] = {0}, newer[4] = {0}, saved;
  __get_cpuid(0, maker + EAX, maker + EBX, maker + ECX, maker + EDX);
  __get_cpuid(1, basic + EAX, basic + EBX, basic + ECX, basic + EDX);
  __get_cpuid_count(7, 0, extended + EAX, extended + EBX, extended + ECX, extended + EDX);
  if (extended[EAX] >= 1) __get_cpuid_count(7, 1, newer + EAX, newer + EBX, newer + ECX, newer + EDX);

  if (!has_all(basic[ECX], bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) || !has_all(extended[EBX], bit_AVX2)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#if defined(__APPLE__) /* it starts to save them when a thread first uses them */
  if (sysctl_number("hw.optional.avx512f")) saved |= AVX512_REGISTERS;
#endif
  if (!has_all(saved, AVX_REGISTERS)) return 0;
  const unsigned avx2 = CPU_AVX2 | (newer[EAX] & AVX_VNNI ? CPU_AVX_VNNI : 0);

  if (!has_all(saved, AVX512_REGISTERS)) return avx2;
  if (!has_all(extended[EBX], bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) return avx2;
  return avx2 | CPU_AVX512 | (extended[ECX] & bit_AVX512VNNI ? CPU_AVX512_VNNI : 0) |
         (newer[EAX] & AVX512_BF16 ? CPU_BFLOAT16 : 0) | (maker[EBX] == signature_AMD_ebx ? CPU_SPARE_ADDERS : 0);
}

#elif defined(__aarch64__)
/* HAS(the feature's name on macOS, its number on Windows, its word and bit on Linux) */
#if defined(__APPLE__)
#define HAS(name, number, word, bit) sysctl_number("hw.optional.arm.FEAT_" name)
#elif defined(_WIN32)
#define HAS(name, number, word, bit) IsProcessorFeaturePresent(number)
#elif defined(__linux__)
#include <sys/auxv.h>
#define HAS(name, number, word, bit) (getauxval(word) >> (bit) & 1)
#else
#define HAS(name, number, word, bit) false
#endif

unsigned processor_features(void) {
  const unsigned neon = CPU_NEON | (HAS("FP16", 67, AT_HWCAP, 10) ? CPU_FLOAT16 : 0);
  if (!HAS("DotProd", 43, AT_HWCAP, 20)) return neon;
  return neon | CPU_DOT | (HAS("I8MM", 66, AT_HWCAP2, 13) ? CPU_I8MM : 0);
}

#else
unsigned processor_features(void) { return 0; }
#endif
