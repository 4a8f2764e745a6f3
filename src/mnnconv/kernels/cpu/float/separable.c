/* A depthwise convolution, with the convolution before it and the pointwise one after it if they are given.

   The wide tensors between the three never exist whole. Expanded lines live in a ring in the scratch for as long as
   the window covers them, and a band of depthwise lines is projected as soon as it is complete. */
#include "depthwise.h"
#include "gemm.h"
#include "two_lines.h"

/* An item is a line of output. `expand.data` and `project.data` are NULL for a layer that is absent. With `expand`,
   `x_spacing` leads from one window of that convolution to the next, and `depth_offsets` through a window. With
   `project`, all pixels of `y` are evenly spaced, and so are those of its residual.
   Scratch: `ring` lines of input, then `band` lines of output of the depthwise layer, with pixels `pitch` apart.
   From float number `room` on, the staged input of a product. */
KERNEL(separable,
  const float *x; spacing x_spacing; const int32_t *depth_offsets; matrix expand; epilogue expand_post;
  depthwise_layer layer;
  matrix project; epilogue project_post; float *y; spacing y_spacing;
  isize ring, band, pitch, room;
);

static float *ring_line(const separable_arguments *p, const worker *self, isize line) {
  return (float *)self->scratch + line % p->ring * p->layer.across.input * p->pitch;
}

/* Lines that follow each other both in `x` and in the ring make one product. `output` is prefetched meanwhile. */
static void expand_lines(const separable_arguments *p, const worker *self, const float *image, isize line, isize end,
                         region output) {
  const isize width = p->layer.across.input, part = line < end ? output.bytes / (end - line) : 0;
  const bool adjacent = p->x_spacing.line == width * p->x_spacing.pixel;
  for (isize count; line < end; line += count, output.start += count * part) {
    count = adjacent ? imin(end - line, p->ring - line % p->ring) : 1;
    const float *x = image + line * p->x_spacing.line;
    multiply(&(product){
      .rows = count * width, .a = x, .a_stride = p->x_spacing.pixel,
      .depth_offsets = p->depth_offsets, .w = p->expand,
      .y = ring_line(p, self, line), .y_stride = p->pitch, .post = p->expand_post,
      .staged = (float *)self->scratch + p->room,
      .upcoming = {{output.start, count * part}, rows_after(x, count, p->x_spacing.line)},
    });
  }
}

/* One past the last line of input that output `line` reads. */
static isize input_end(const window *down, isize line) {
  return imin(down->input, line * down->stride - down->pad + (down->size - 1) * down->dilation + 1);
}

static const float *input_line(const separable_arguments *p, const worker *self, const float *image, isize line) {
  return p->expand.data ? ring_line(p, self, line) : image + line * p->x_spacing.line;
}

/* The depthwise layer's output lines [line, end). */
static void filter_lines(const separable_arguments *p, const worker *self, const float *image, isize line, isize end,
                         float *y, isize y_stride, isize y_line) {
  const window *down = &p->layer.down;
  const isize x_stride = p->expand.data ? p->pitch : p->x_spacing.pixel;
  const float *lines[down->size + 2];
  for (; line + 1 < end && takes_two_lines(&p->layer); line += 2, y += 2 * y_line) {
    for (isize t = 0, at = line * down->stride - down->pad; t < down->size + down->stride; t++, at++)
      lines[t] = at >= 0 && at < down->input ? input_line(p, self, image, at) : NULL;
    depthwise_two_lines(&p->layer, lines, x_stride, y, y_stride, y_line);
  }
  for (; line < end; line++, y += y_line) {
    const reach r = reach_of(down, line);
    for (isize t = r.first; t < r.end; t++) lines[t] = input_line(p, self, image, r.origin + t * down->dilation);
    depthwise_line(&p->layer, lines, r.first, r.end, x_stride, y, y_stride);
  }
}

/* `memo` is the item after the last one computed here: if that comes next, the ring already holds part of its input. */
static void separable(const separable_arguments *p, isize begin, isize end, worker *self) {
  const window *down = &p->layer.down;
  const isize width = p->layer.across.output;
  float *band = (float *)self->scratch + p->ring * p->layer.across.input * p->pitch;
  for (isize count; begin < end; self->memo = begin += count) {
    const isize line = begin % down->output, pixel = begin * width;
    const float *image = p->x + begin / down->output * p->x_spacing.image;
    float *y = p->y + begin / down->output * p->y_spacing.image + line * p->y_spacing.line;
    count = imin(imin(end - begin, p->band), down->output - line);
    if (p->expand.data) {
      const isize held = line > 0 && self->memo == begin ? input_end(down, line - 1) : 0;
      const isize first = imax(0, line * down->stride - down->pad);
      const region output = rows_at(y, p->project.data ? 0 : count, p->y_spacing.line);
      expand_lines(p, self, image, imax(first, held), input_end(down, line + count - 1), output);
    }
    if (p->project.data) filter_lines(p, self, image, line, line + count, band, p->pitch, width * p->pitch);
    else filter_lines(p, self, image, line, line + count, y, p->y_spacing.pixel, p->y_spacing.line);
    if (p->project.data)
      multiply(&(product){
        .rows = count * width, .a = band, .a_stride = p->pitch, .w = p->project,
        .y = y, .y_stride = p->y_spacing.pixel,
        .post = epilogue_from(&p->project_post, 0, pixel * p->project_post.residual_stride),
        .upcoming = {rows_after(y, count, p->y_spacing.line)}, .staged = (float *)self->scratch + p->room,
      });
  }
}
