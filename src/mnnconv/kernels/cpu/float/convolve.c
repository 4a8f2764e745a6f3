/* Direct convolution in any number of dimensions, dense layers and batched matrix products: one kernel.

   A row of the product is an output pixel, and its depth runs over the window and the input channels. Padding, where
   there is any, is already in `x`. The batch covers whatever repeats the product: groups, or a MatMul's leading
   axes. */
#include "../loops.h"
#include "gemm.h"

/* An item is one panel of one block of rows of one batch entry, in that order from the innermost. With `panels_first`
   the first two change places, so that threads share out the weights rather than the rows. */
KERNEL(convolve,
  const float *x; const int32_t *depth_offsets; matrix w; float *y; epilogue post;
  nest pixels; isize x_pixel_strides[MAX_RANK], y_stride, rows, row_blocks, panels_first;
  nest batch; isize x_strides[MAX_RANK], w_strides[MAX_RANK], y_strides[MAX_RANK], residual_strides[MAX_RANK];
  isize channel_strides[MAX_RANK];
);

/* The next block's part of the wider of input and output. */
static region following_rows(const product *job) {
  if (job->a_stride > job->y_stride) return rows_after(job->a, job->rows, job->a_stride);
  if (job->post.residual) return rows_after(job->post.residual, job->rows, job->post.residual_stride);
  return rows_after(job->y, job->rows, job->y_stride);
}

static void convolve_block(const convolve_arguments *p, isize entry, isize block, isize first_panel, isize end_panel,
                           worker *self) {
  const isize row = p->rows * block / p->row_blocks;
  cursor at;
  seek(&at, &p->batch, entry);
  product job = {
    .rows = p->rows * (block + 1) / p->row_blocks - row,
    .a = p->x + offset_of(&at, &p->batch, p->x_strides),
    .depth_offsets = p->depth_offsets,
    .w = p->w,
    .y = p->y + offset_of(&at, &p->batch, p->y_strides) + row * p->y_stride,
    .y_stride = p->y_stride,
    .post = epilogue_from(&p->post, offset_of(&at, &p->batch, p->channel_strides),
                          offset_of(&at, &p->batch, p->residual_strides) + row * p->post.residual_stride),
  };
  job.w.data += offset_of(&at, &p->batch, p->w_strides);
  if (p->pixels.rank > 1) {
    list_offsets(&p->pixels, p->x_pixel_strides, row, job.rows, self->scratch);
    job.row_offsets = self->scratch;
  } else {
    job.a_stride = p->x_pixel_strides[0];
    job.a += row * job.a_stride;
  }
  if (!job.w.streamed) job.upcoming = following_rows(&job);
  job.w.streamed |= self->memo != entry;
  self->memo = entry;
  multiply_columns(&job, first_panel * p->w.panel, imin(end_panel * p->w.panel, p->w.columns));
}

/* Scratch: an `isize` for each row of a block. `memo` is the batch entry whose weights this thread has met; until
   then they are not in its cache, however small they are. */
static void convolve(const convolve_arguments *p, isize begin, isize end, worker *self) {
  const isize panels = ceil_div(p->w.columns, p->w.panel), per_entry = panels * p->row_blocks;
  while (begin < end) {
    const isize entry = begin / per_entry, item = begin % per_entry;
    const isize block = p->panels_first ? item % p->row_blocks : item / panels;
    const isize panel = p->panels_first ? item / p->row_blocks : item % panels;
    const isize count = p->panels_first ? 1 : imin(end - begin, panels - panel);
    convolve_block(p, entry, block, panel, panel + count, self);
    begin += count;
  }
}
