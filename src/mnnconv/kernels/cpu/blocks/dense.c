/* Dense layers whose weights are blocks of 4- or 8-bit codes, multiplied as integers.

   In a block, w = (code - zero) * scale + offset and x = byte * x_scale. The block therefore adds
   (sum(code * byte) - zero * sum(byte)) * x_scale * scale + sum(x) * offset. */
#include "../float/vmath.h"
#include "rows.h"

#define PANEL 32
#define PANEL_VECTORS (PANEL / LANES)
#define TILE_VECTORS 2
/* A core reads several streams faster than one, as it prefetches each by itself: by 40% on Ice Lake. */
#define STREAMS 4
#define PREFETCH_BYTES 1024

/* The weights are in panels of PANEL columns. `data` starts with [panel][block][scale, offset][column]: float16 with
   `half`, and only the scales without `offsets`. The codes follow, as [panel][block][octet] dealt in turn to STREAMS
   streams of equal length. Each entry is [column], or at 8 bits [even, odd][column].
   `bias` fills whole panels. A layer without columns is absent. */
RECORD(block_layer, const uint8_t *data; const float *bias; float *y; isize y_stride, columns, bits, half, offsets;);

CHOICES(block_function, IDENTITY, SILU, GELU, GELU_TANH);

/* y = function(clip(x * w + bias + residual)) for each of up to three layers with one input. With `gated` there are
   two, and only `first` has a y, which is then multiplied by x * w + bias of `second`.
   An item is one panel for a chunk of `chunk_rows` rows.
   Scratch: two panels of floats for a chunk, then the chunk's rounded rows. */
KERNEL(block_dense,
  const float *x, *residual; isize x_stride, residual_stride, rows, chunk_rows, depth, block, gated;
  block_layer first, second, third; float low, high; block_function function;
);

typedef struct {
  const uint8_t *parameters, *codes; /* the panel's own, and the whole layer's */
  size_t entry;                      /* the number of the panel's first among the layer's codes */
  isize blocks, octets, parameter_bytes, stream_bytes;
  bool half, offsets;
} panel;

INLINE vf load_parameters(const panel *w, isize first) {
  return w->half ? vload_halves(w->parameters + 2 * first) : vload((const float *)w->parameters + first);
}

/* Adds to `vectors` vectors from `column` on of sums[rows][PANEL]. `rows`, `vectors` and `bits` are constants at each
   call site, so that `dots` stays in registers. */
INLINE void tile(panel w, const int8_t *x, float *restrict sums, isize column, int rows, int vectors, int bits) {
  for (isize block = 0; block < w.blocks; block++, w.parameters += w.parameter_bytes) {
    const block_summary *summaries = (const block_summary *)x;
    x += rows * sizeof *summaries;
    for (isize i = 0; i < w.parameter_bytes; i += CACHE_LINE) __builtin_prefetch(w.parameters + i + PREFETCH_BYTES);

    vi dots[TALL_TILE][PANEL_VECTORS];
    UNROLL for (int m = 0; m < rows; m++) {
      const vi start = ((vi){0} + summaries[m].byte_sum) * -zero_code(bits);
      UNROLL for (int n = 0; n < vectors; n++) dots[m][n] = start;
    }
    for (const size_t end = w.entry + (size_t)w.octets; w.entry < end; w.entry++, x += 8 * rows) {
      const uint8_t *entry = w.codes + w.entry % STREAMS * w.stream_bytes + w.entry / STREAMS * PANEL * bits;
      UNROLL for (int i = 0; i < PANEL * bits; i += CACHE_LINE) __builtin_prefetch(entry + i + PREFETCH_BYTES);
      octets codes[PANEL_VECTORS];
      UNROLL for (int n = 0; n < vectors; n++)
        codes[n] = vload_octets(entry + 4 * (column + n * LANES), 4 * PANEL, bits);
      UNROLL for (int m = 0; m < rows; m++)
        UNROLL for (int n = 0; n < vectors; n++) dots[m][n] = vdot_octets(dots[m][n], codes[n], x + 8 * m, bits);
    }
    UNROLL for (int n = 0; n < vectors; n++) {
      const isize first = column + n * LANES;
      const vf scale = load_parameters(&w, first);
      const vf offset = w.offsets ? load_parameters(&w, PANEL + first) : vsplat(0);
      UNROLL for (int m = 0; m < rows; m++) {
        float *sum = sums + m * PANEL + first;
        vstore(sum, vload(sum) + offset * summaries[m].sum + vfloat(dots[m][n]) * summaries[m].scale * scale);
      }
    }
  }
}

/* One row reads whole panels in one pass, as memory bounds it. */
INLINE void multiply_tile(panel w, const int8_t *x, float *sums, isize height, int bits) {
  if (height == 1) tile(w, x, sums, 0, 1, PANEL_VECTORS, bits);
  else
    for (isize column = 0; column < PANEL; column += TILE_VECTORS * LANES) {
      if (height == TALL_TILE) tile(w, x, sums, column, TALL_TILE, TILE_VECTORS, bits);
      else tile(w, x, sums, column, SHORT_TILE, TILE_VECTORS, bits);
    }
}

/* sums = x * w + bias for panel number `index`. */
static void multiply_panel(const block_dense_arguments *p, const block_layer *layer, isize index, const int8_t *x,
                           isize rows, float *sums) {
  panel w = {
    .blocks = ceil_div(p->depth, p->block), .octets = ceil_div(p->block, 8), .half = layer->half,
    .offsets = layer->offsets, .parameter_bytes = PANEL * (layer->half ? 2 : 4) * (layer->offsets ? 2 : 1),
  };
  const isize all_blocks = ceil_div(layer->columns, PANEL) * w.blocks;
  w.parameters = layer->data + index * w.blocks * w.parameter_bytes;
  w.codes = layer->data + all_blocks * w.parameter_bytes;
  w.entry = (size_t)(index * w.blocks * w.octets);
  w.stream_bytes = ceil_div(all_blocks * w.octets, STREAMS) * PANEL * layer->bits;
  for (isize m = 0; m < rows; m++) memcpy(sums + m * PANEL, layer->bias + index * PANEL, sizeof(float[PANEL]));
  for (isize height; rows; rows -= height, sums += height * PANEL, x += height * w.blocks * rounded_size(p->block)) {
    height = tile_height(rows);
    if (layer->bits == 4) multiply_tile(w, x, sums, height, 4);
    else multiply_tile(w, x, sums, height, 8);
  }
}

INLINE vf apply(block_function function, vf x) {
  switch (function) {
    case SILU: return x * vsigmoid(x);
    case GELU: return vgelu(x);
    case GELU_TANH: return vgelu_tanh(x);
    default: return x;
  }
}

static void store_panel(const block_dense_arguments *p, const block_layer *layer, isize column, isize row, isize rows,
                        const float *sums, const float *factors) {
  const isize columns = imin(PANEL, layer->columns - column);
  for (isize m = 0; m < rows; m++)
    for (isize i = 0; i < columns; i += LANES) {
      vf v = vload(sums + m * PANEL + i);
      if (p->residual) v += vload_n(p->residual + (row + m) * p->residual_stride + column + i, columns - i);
      v = apply(p->function, vclip(v, vsplat(p->low), vsplat(p->high)));
      if (p->gated) v *= vload(factors + m * PANEL + i);
      vstore_n(layer->y + (row + m) * layer->y_stride + column + i, v, columns - i);
    }
}

INLINE isize count_panels(const block_layer *layer) { return layer->y ? ceil_div(layer->columns, PANEL) : 0; }

/* `memo` is the chunk whose rows the scratch holds. */
static void block_dense(const block_dense_arguments *p, isize begin, isize end, worker *self) {
  const block_layer *const layers[] = {&p->first, &p->second, &p->third};
  const isize panels = count_panels(layers[0]) + count_panels(layers[1]) + count_panels(layers[2]);
  float *sums = self->scratch, *factors = sums + p->chunk_rows * PANEL;
  int8_t *rounded = (int8_t *)(factors + p->chunk_rows * PANEL);
  for (isize item = begin; item < end; item++) {
    const isize chunk = item / panels, row = chunk * p->chunk_rows, rows = imin(p->chunk_rows, p->rows - row);
    if (self->memo != chunk) round_rows(p->x + row * p->x_stride, p->x_stride, rows, p->depth, p->block, rounded);
    self->memo = chunk;
    isize index = item % panels;
    const block_layer *const *layer = layers;
    for (; index >= count_panels(*layer); layer++) index -= count_panels(*layer);
    multiply_panel(p, *layer, index, rounded, rows, sums);
    if (p->gated) multiply_panel(p, &p->second, index, rounded, rows, factors);
    store_panel(p, *layer, index * PANEL, row, rows, sums, factors);
  }
}

#define TYPES(F) F(block_layer) F(block_function)
#define KERNELS(F) F(block_dense)

KERNEL_TABLE(TYPES, KERNELS);
