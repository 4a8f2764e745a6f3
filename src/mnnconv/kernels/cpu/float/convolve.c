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
  nest pixels; isize x_pixel_strides[MAX_RANK], y_stride, rows, row_blocks, panels_first, threads, room;
  nest batch; isize x_strides[MAX_RANK], w_strides[MAX_RANK], y_strides[MAX_RANK], residual_strides[MAX_RANK];
  isize channel_strides[MAX_RANK];
);

/* Whether a thread is dealt the blocks from this one on. */
static bool starts_share(const convolve_arguments *p, isize block) {
  return block * p->threads % p->row_blocks < p->threads;
}

/* For weights that stay in the cache. They are streamed in a thread's first block. The next block's rows are
   prefetched, but after a thread's last block those are another's, and the next layer's weights are wanted instead. */
static void choose_prefetches(const convolve_arguments *p, isize block, product *job) {
  const epilogue *post = &job->post;
  job->w.streamed = starts_share(p, block);
  if (!starts_share(p, block + 1)) {
    job->upcoming[0] = rows_after(job->a, job->rows, job->a_stride);
    job->upcoming[1] = post->residual ? rows_after(post->residual, job->rows, post->residual_stride)
                                      : rows_after(job->y, job->rows, job->y_stride);
  } else if (!job->w.streamed) {
    job->upcoming[0] = rows_after(job->w.data, panel_height(&job->w), round_up(job->w.columns, LANES));
  }
}

static void convolve_block(const convolve_arguments *p, isize entry, isize block, isize first_panel, isize end_panel,
                           worker *self) {
  const isize row = p->rows * block / p->row_blocks;
  const bool again = self->memo == entry * p->row_blocks + block;
  self->memo = entry * p->row_blocks + block;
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
    .staged = (float *)self->scratch + p->room,
    .already_staged = again,
  };
  job.w.data += offset_of(&at, &p->batch, p->w_strides);
  if (p->pixels.rank > 1) {
    if (!again) list_offsets(&p->pixels, p->x_pixel_strides, row, job.rows, self->scratch);
    job.row_offsets = self->scratch;
  } else {
    job.a_stride = p->x_pixel_strides[0];
    job.a += row * job.a_stride;
  }
  if (!job.w.streamed) choose_prefetches(p, block, &job);
  multiply_columns(&job, first_panel * p->w.panel, imin(end_panel * p->w.panel, p->w.columns));
}

/* Scratch: an `isize` for each row of a block; from float number `room` on, its staged rows. `memo` is the block,
   of all entries, that it holds. */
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
