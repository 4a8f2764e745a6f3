/* What every kernel is made of.

   A kernel computes items [begin, end) of some work from a struct of arguments. It never allocates and checks no
   shape: Python chooses the algorithm and fills the struct. KERNEL, RECORD and CHOICES keep the text of what they
   declare, and Python derives the structs' layout from that text, so an argument is written down only here, in C.
   A field is a pointer, an `isize`, a `float`, a record or a choice, or an array of numbers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t isize;

#if defined(__SANITIZE_ADDRESS__) /* one instrumented copy of a function checks as much as many, and compiles sooner */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__) /* given a count, it unrolls a loop before inlining has made its length a constant */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#endif
#define CACHE_LINE 64

/* `pointer += step` as one addition. Left to itself, a compiler works out every address of an unrolled loop in advance
   and then has no registers to keep them in. */
#define STEP(pointer, step)      \
  do {                           \
    (pointer) += (step);         \
    __asm__("" : "+r"(pointer)); \
  } while (0)

/* One thread's state during one command. */
typedef struct {
  void *scratch; /* as many bytes as the command asked for, aligned to a cache line */
  isize memo;    /* a kernel's note of what `scratch` holds; -1 when the command starts */
  bool fault;    /* set by a kernel that meets data it cannot use, such as an index out of range */
} worker;

typedef void kernel_function(const void *arguments, isize begin, isize end, worker *self);

typedef struct {
  const char *kind; /* "kernel", "record" or "choices" */
  const char *name;
  const char *text;
  isize size;
  kernel_function *run;
} declaration;

/* Kernel sources are compiled once per instruction set, with KERNEL_SET naming it. SYMBOL keeps the copies apart. */
#define JOIN_(set, name) mnn_##set##_##name
#define JOIN(set, name) JOIN_(set, name)
#define SYMBOL(name) JOIN(KERNEL_SET, name)
#define TEXT(...) #__VA_ARGS__

#define DESCRIBE_TYPE(kind, name, ...) \
  __attribute__((unused)) static const declaration name##_declaration = {kind, #name, #__VA_ARGS__, sizeof(name), NULL}

#define RECORD(name, ...)              \
  typedef struct { __VA_ARGS__ } name; \
  DESCRIBE_TYPE("record", name, __VA_ARGS__)

#define CHOICES(name, ...) \
  typedef isize name;      \
  enum { __VA_ARGS__ };    \
  DESCRIBE_TYPE("choices", name, __VA_ARGS__)

/* Declares `name_arguments`, and the function `name` that the file must then define. */
#define KERNEL(name, ...)                                                                        \
  typedef struct { __VA_ARGS__ } name##_arguments;                                               \
  static void name(const name##_arguments *, isize begin, isize end, worker *);                  \
  static void name##_entry(const void *p, isize begin, isize end, worker *self) {                \
    name(p, begin, end, self);                                                                   \
  }                                                                                              \
  const declaration SYMBOL(name##_kernel) = {"kernel", #name, TEXT(__VA_ARGS__), sizeof(name##_arguments), name##_entry}

/* Defines a kernel set's table from two lists of names, each a macro that applies its argument to every name. */
#define KERNEL_TABLE(TYPES, KERNELS) \
  KERNELS(TABLE_EXTERN)              \
  const declaration *const SYMBOL(table)[] = {TYPES(TABLE_TYPE) KERNELS(TABLE_KERNEL) NULL}
#define TABLE_EXTERN(name) extern const declaration SYMBOL(name##_kernel);
#define TABLE_TYPE(name) &name##_declaration,
#define TABLE_KERNEL(name) &SYMBOL(name##_kernel),

INLINE isize imin(isize a, isize b) { return a < b ? a : b; }
INLINE isize imax(isize a, isize b) { return a > b ? a : b; }
INLINE isize ceil_div(isize a, isize b) { return (a + b - 1) / b; }
INLINE isize round_up(isize a, isize b) { return ceil_div(a, b) * b; }
