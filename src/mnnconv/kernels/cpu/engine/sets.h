/* The kernel sets of this build: each is one family of kernels, compiled for one instruction set. */
#pragma once

#include "../kernel.h"

typedef struct {
  const char *name;
  const char *isa;                 /* the value of MNNCONV_ISA that it belongs to */
  const declaration *const *table; /* ends with NULL */
  bool usable;                     /* on this processor */
} kernel_set;

/* Whether this processor has all these features of `system.h`. It is asked only once. */
bool has_features(int needs);

/* Describes set number `index`, or returns false past the last. Within a family the fastest comes first. */
bool find_kernel_set(isize index, kernel_set *found);
