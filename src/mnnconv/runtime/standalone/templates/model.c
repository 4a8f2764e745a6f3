/* An instance of the model. This file and the engine are compiled for the plain architecture, so that they run on a
   processor that lacks the kernels' instructions. */
#pragma GCC visibility push(default)
#include "../include/mnn_model.h"
#pragma GCC visibility pop

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../kernels/engine/encoded.h"
#include "../kernels/engine/system.h"

#if __SIZEOF_POINTER__ != 8 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "A compiled model needs a little-endian processor of 64 bits"
#endif

/* An input or an output. The kernels see one of int64 as a copy in int32. */
typedef struct {
  mnn_model_tensor tensor;
  isize narrow_offset;     /* of that copy, in the arena */
  const char *overflow[2]; /* the message before and after a value that does not fit there */
} port;

#include "plan.h"

enum { INPUTS = MNN_MODEL_INPUTS, PORTS = MNN_MODEL_INPUTS + MNN_MODEL_OUTPUTS };

extern const char mnn_model_weights[];

struct mnn_model {
  char *arena;
  thread_pool *pool;
  const char *fault; /* of the last run */
  char message[MESSAGE_BYTES];
  command commands[];
};

const mnn_model_tensor *mnn_model_input(size_t index) {
  return index < PORTS && (isize)index < INPUTS ? &ports[index].tensor : NULL;
}

const mnn_model_tensor *mnn_model_output(size_t index) {
  return index < MNN_MODEL_OUTPUTS ? &ports[INPUTS + index].tensor : NULL;
}

/* Every page is touched now, so that the first run does not wait for it. */
static char *allocate_arena(void) {
  const isize alignment = ARENA_BYTES < HUGE_PAGE / 4 ? CACHE_LINE : HUGE_PAGE;
  const isize bytes = round_up(ARENA_BYTES + 1, alignment);
  char *arena = aligned_allocate(alignment, bytes);
  if (arena && alignment == HUGE_PAGE) prefer_huge_pages(arena, bytes);
  return arena ? memset(arena, 0, ARENA_BYTES + 1) : NULL;
}

mnn_model_status mnn_model_create(mnn_model **instance) {
  if (!instance) return MNN_MODEL_INVALID_ARGUMENT;
  *instance = NULL;
  if (FEATURES & ~processor_features()) return MNN_MODEL_UNSUPPORTED_PROCESSOR;
  mnn_model *self = calloc(1, sizeof *self + COMMANDS * sizeof(command));
  if (!self || !(self->arena = allocate_arena()) || !(self->pool = pool_create(MNN_MODEL_THREADS))) {
    mnn_model_free(self);
    return MNN_MODEL_OUT_OF_MEMORY;
  }
  if (pool_acquire(self->pool)) pool_release(self->pool); /* starts the threads */
  const size_t *words = encoded_commands;
  for (isize i = 0; i < COMMANDS; i++) words = decode_command(words, kernels, &self->commands[i]);
  *instance = self;
  return MNN_MODEL_OK;
}

void mnn_model_free(mnn_model *instance) {
  if (!instance) return;
  if (instance->pool) pool_destroy(instance->pool);
  aligned_free(instance->arena);
  free(instance);
}

/* Gives what is wrong with the caller's pointers, or NULL. Those of empty tensors may be anything. */
static const char *check_pointers(char *const *data) {
  for (isize i = 0; i < PORTS; i++) {
    const mnn_model_tensor *tensor = &ports[i].tensor;
    const uintptr_t start = (uintptr_t)data[i];
    if (!tensor->bytes) continue;
    if (!start) return "a tensor's pointer is NULL";
    if (start % (tensor->bytes / tensor->elements)) return "a tensor's pointer is not aligned to its elements";
    for (isize j = 0; i >= INPUTS && j < i; j++) {
      const uintptr_t other = (uintptr_t)data[j], bytes = ports[j].tensor.bytes;
      if (bytes && start < other + bytes && other < start + tensor->bytes) return "an output overlaps another tensor";
    }
  }
  return NULL;
}

static bool narrow_input(mnn_model *self, const port *input, const int64_t *wide, int32_t *narrow) {
  for (size_t i = 0; i < input->tensor.elements; i++) {
    narrow[i] = (int32_t)wide[i];
    if (narrow[i] == wide[i]) continue;
    snprintf(self->message, MESSAGE_BYTES, "%s%" PRId64 "%s", input->overflow[0], wide[i], input->overflow[1]);
    self->fault = self->message;
    return false;
  }
  return true;
}

static void widen_output(const port *output, const int32_t *narrow, int64_t *wide) {
  for (size_t i = 0; i < output->tensor.elements; i++) wide[i] = narrow[i];
}

static bool is_wide(isize index) { return ports[index].tensor.dtype == MNN_MODEL_INT64; }

mnn_model_status mnn_model_run(mnn_model *instance, const void *const *inputs, void *const *outputs) {
  if (!instance) return MNN_MODEL_INVALID_ARGUMENT;
  char *given[PORTS], *buffers[1 + PORTS + 1], **planned = buffers + 1;
  for (isize i = 0; i < INPUTS; i++) given[i] = inputs ? (char *)inputs[i] : NULL;
  for (isize i = INPUTS; i < PORTS; i++) given[i] = outputs ? outputs[i - INPUTS] : NULL;
  if ((instance->fault = check_pointers(given))) return MNN_MODEL_INVALID_ARGUMENT;

  buffers[0] = instance->arena;
  for (isize i = 0; i < PORTS; i++) planned[i] = is_wide(i) ? instance->arena + ports[i].narrow_offset : given[i];
  planned[PORTS] = (char *)mnn_model_weights;
  for (isize i = 0; i < INPUTS; i++)
    if (is_wide(i) && !narrow_input(instance, &ports[i], (int64_t *)given[i], (int32_t *)planned[i]))
      return MNN_MODEL_INVALID_INPUT;

  thread_pool *pool = pool_acquire(instance->pool) ? instance->pool : NULL;
  const isize failed = run_commands(instance->commands, COMMANDS, buffers, pool, MNN_MODEL_THREADS, NULL);
  if (pool) pool_release(pool);
  if (failed >= 0) {
    instance->fault = fault_message(failed);
    return MNN_MODEL_INVALID_INPUT;
  }
  for (isize i = INPUTS; i < PORTS; i++)
    if (is_wide(i)) widen_output(&ports[i], (int32_t *)planned[i], (int64_t *)given[i]);
  return MNN_MODEL_OK;
}

const char *mnn_model_explain(const mnn_model *instance, mnn_model_status status) {
  const char *fault = instance ? instance->fault : NULL;
  switch (status) {
    case MNN_MODEL_OK: return "no error";
    case MNN_MODEL_UNSUPPORTED_PROCESSOR: return "the model was compiled for " PROCESSOR ", which this is not";
    case MNN_MODEL_OUT_OF_MEMORY: return "there is not enough memory to run the model";
    case MNN_MODEL_INVALID_ARGUMENT: return fault ? fault : "a pointer is not valid";
    case MNN_MODEL_INVALID_INPUT: return fault ? fault : "an input holds a value that the model cannot take";
  }
  return "unknown status";
}
