/* The sequential part of RNN, LSTM and GRU layers. The inputs of all steps have been multiplied by their weights. */
#include "gemm.h"
#include "operations.h"
#include "vmath.h"

/* An item is a block of the batch in one direction; the second direction runs backward.
   gates   [steps][batch][directions][gates * size], overwritten
   y       [steps][directions][batch][size]
   h, c    [directions][batch][size]: the initial states, replaced by the final ones; `c` is for an LSTM
   r       the weights of the state, `r_stride` floats apart for each direction
   A GRU's `r` and `bias` are those of update and reset; `candidate` and `candidate_bias` are the third gate's.
   Scratch for a GRU: `size` floats for each row of a block. */
KERNEL(recurrent,
  cell_kind kind; isize steps, batch, directions, size, width, blocks;
  float *gates, *y, *h, *c;
  matrix r, candidate; isize r_stride, candidate_stride; const float *bias, *candidate_bias;
);

/* One step of one block. */
typedef struct {
  isize direction, rows, size;
  float *gates;
  isize stride; /* between the rows of `gates` */
  float *h, *c, *spare;
} step;

/* y = bias + x * w, added to what `y` holds if `accumulate`. */
static void project(const step *s, const float *x, matrix w, isize w_stride, const float *bias, float *y,
                    isize y_stride, bool accumulate) {
  product job = {.rows = s->rows, .a = x, .a_stride = s->size, .w = w, .y = y, .y_stride = y_stride};
  job.post = NO_EPILOGUE;
  job.w.data += s->direction * w_stride;
  job.post.bias = bias;
  job.start = accumulate ? y : NULL;
  job.start_stride = y_stride;
  multiply(&job);
}

#define EACH_VECTOR(s) \
  for (isize row = 0; row < (s)->rows; row++) \
    for (isize i = 0, n = (s)->size; n > 0; i += LANES, n -= LANES)
#define GATE(s, number) vload_n((s)->gates + row * (s)->stride + (number) * (s)->size + i, n)
#define STATE(s, field) ((s)->field + row * (s)->size + i)

static void lstm_gates(const step *s) {
  EACH_VECTOR(s) {
    const vf c = vsigmoid(GATE(s, 2)) * vload_n(STATE(s, c), n) + vsigmoid(GATE(s, 0)) * vtanh(GATE(s, 3));
    vstore_n(STATE(s, c), c, n);
    vstore_n(STATE(s, h), vsigmoid(GATE(s, 1)) * vtanh(c), n);
  }
}

static void gru_gates(const recurrent_arguments *p, const step *s) {
  const float *bias = p->candidate_bias + s->direction * p->width;
  if (p->kind == GRU_RESET_FIRST) {
    EACH_VECTOR(s) vstore_n(STATE(s, spare), vsigmoid(GATE(s, 1)) * vload_n(STATE(s, h), n), n);
    project(s, s->spare, p->candidate, p->candidate_stride, bias, s->gates + 2 * s->size, s->stride, true);
  } else {
    project(s, s->h, p->candidate, p->candidate_stride, bias, s->spare, s->size, false);
  }
  EACH_VECTOR(s) {
    vf candidate = GATE(s, 2);
    if (p->kind == GRU_RESET_LAST) candidate += vsigmoid(GATE(s, 1)) * vload_n(STATE(s, spare), n);
    const vf update = vsigmoid(GATE(s, 0));
    vstore_n(STATE(s, h), (1.0f - update) * vtanh(candidate) + update * vload_n(STATE(s, h), n), n);
  }
}

static void recurrent(const recurrent_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    const isize direction = item / p->blocks, block = item % p->blocks, first = p->batch * block / p->blocks;
    const isize state = (direction * p->batch + first) * p->size;
    step s = {
      .direction = direction, .rows = p->batch * (block + 1) / p->blocks - first, .size = p->size,
      .stride = p->directions * p->width, .h = p->h + state, .c = p->c ? p->c + state : NULL, .spare = self->scratch,
    };
    for (isize done = 0; done < p->steps; done++) {
      const isize t = direction ? p->steps - 1 - done : done;
      s.gates = p->gates + (t * p->batch + first) * s.stride + direction * p->width;
      project(&s, s.h, p->r, p->r_stride, p->bias ? p->bias + direction * p->width : NULL, s.gates, s.stride, true);
      if (p->kind == RNN) map_rows(TANH, 0, s.gates, s.stride, s.h, s.size, s.rows, s.size);
      else if (p->kind == LSTM) lstm_gates(&s);
      else gru_gates(p, &s);
      memcpy(p->y + t * p->directions * p->batch * p->size + state, s.h, (size_t)(s.rows * s.size) * sizeof(float));
    }
  }
}
