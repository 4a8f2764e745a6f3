/* The state of the processor, as far as the engine needs it. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

#define FLUSH_DENORMALS 0x8040 /* in results and in operands */
static inline uint64_t float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline void spin_hint(void) { _mm_pause(); }

#elif defined(__aarch64__)
#define FLUSH_DENORMALS (1 << 24)
static inline uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline void spin_hint(void) { __asm__ volatile("yield"); }

#else
#define FLUSH_DENORMALS 0
static inline uint64_t float_mode(void) { return 0; }
static inline void set_float_mode(uint64_t mode) { (void)mode; }
static inline void spin_hint(void) {}
#endif
