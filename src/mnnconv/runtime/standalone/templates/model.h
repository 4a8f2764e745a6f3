/* A model compiled by mnnconv @VERSION@, for @PROCESSOR@.

   The library has no global state. Any number of instances may run at once, each in one call at a time. They share
   the weights, which are constants of the program. */
#ifndef MNN_MODEL_H
#define MNN_MODEL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Tensors are dense and row-major, with the shapes and the layout of the source model. */
#define MNN_MODEL_INPUTS @INPUTS@
#define MNN_MODEL_OUTPUTS @OUTPUTS@

@TENSOR_MACROS@

/* The threads of a run, the caller's included. */
#define MNN_MODEL_THREADS @THREADS@

typedef enum {
  MNN_MODEL_FLOAT32,
  MNN_MODEL_INT64,
  MNN_MODEL_INT32,
  MNN_MODEL_INT8,
  MNN_MODEL_UINT8,
  MNN_MODEL_BOOL /* one byte, 0 or 1 */
} mnn_model_dtype;

typedef struct {
  const char *name; /* UTF-8 */
  mnn_model_dtype dtype;
  size_t rank;
  const size_t *shape;
  size_t elements, bytes;
} mnn_model_tensor;

/* They give NULL past the last. */
const mnn_model_tensor *mnn_model_input(size_t index);
const mnn_model_tensor *mnn_model_output(size_t index);

typedef enum {
  MNN_MODEL_OK,
  MNN_MODEL_UNSUPPORTED_PROCESSOR,
  MNN_MODEL_OUT_OF_MEMORY,
  MNN_MODEL_INVALID_ARGUMENT, /* a pointer is NULL or misaligned, or an output overlaps another tensor */
  MNN_MODEL_INVALID_INPUT     /* a value that the model cannot take, such as an index out of range */
} mnn_model_status;

typedef struct mnn_model mnn_model;

/* Checks the processor, allocates all the memory of a run and starts the threads. On failure `*instance` is NULL. */
mnn_model_status mnn_model_create(mnn_model **instance);

/* Takes a pointer to each input and to each output, in order. It allocates nothing and changes no input. After a
   failure the outputs hold nothing of use, and the instance can run again. */
mnn_model_status mnn_model_run(mnn_model *instance, const void *const *inputs, void *const *outputs);

/* Says what a status means. Given the instance that returned it, it names the tensor or the node at fault, and the
   text lasts until that instance runs again. `instance` may be NULL. */
const char *mnn_model_explain(const mnn_model *instance, mnn_model_status status);

/* Does nothing with NULL. */
void mnn_model_free(mnn_model *instance);

#ifdef __cplusplus
}
#endif

#endif
