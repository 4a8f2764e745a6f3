/* Kernels in which an item makes one vec4 of one pixel of an image. `count` is the number of those. */

#define AT_ONCE 3 /* cells of a window that an item has in flight */

/* An average divides by the cells that lie from `counted.s01` up to `counted.s23`. */
kernel void pool(int count, int channels, VEC4_SOURCE x, int x_at, WINDOW_PARAMETERS, int average, int4 counted,
                 IMAGE_EPILOGUE_PARAMETERS) {
  if (get_global_id(0) >= count) return;
  const int4 p = vec4_of(get_global_id(0), y_size, channels);
  float4 result = average ? 0.0f : -INFINITY;
  int cells = 0;
  for (int down = 0; down < window.s0; down++)
    for (int first = 0; first < window.s1; first += AT_ONCE) {
      float4 vec4s[AT_ONCE];
      bool seen[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const int2 cell = p.s12 * stride - pad + (int2)(down, first + i) * dilation;
        cells += first + i < window.s1 && all(cell >= counted.s01 && cell < counted.s23);
        seen[i] = first + i < window.s1 && inside(cell.s0, cell.s1, x_size);
        vec4s[i] = read_vec4(x, x_at + (seen[i] ? pixel_at(x_spacing, p.s0, cell.s0, cell.s1) : 0) + p.s3);
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (seen[i]) result = average ? result + vec4s[i] : higher(result, vec4s[i]);
    }
  FINISH_PIXEL(average ? result / (float)cells : result, p);
}

/* The tables hold `taps.s0` entries for each output line, and `taps.s1` for each output pixel. */
kernel void resize(int count, int channels, VEC4_SOURCE x, int x_at, int4 x_spacing, int2 taps,
                   global const int *line_cells, global const float *line_weights,
                   global const int *pixel_cells, global const float *pixel_weights, IMAGE_EPILOGUE_PARAMETERS) {
  if (get_global_id(0) >= count) return;
  const int4 p = vec4_of(get_global_id(0), y_size, channels);
  const int2 first = p.s12 * taps;
  float4 sum = 0.0f;
  for (int down = first.s0; down < first.s0 + taps.s0; down++)
    for (int across = first.s1; across < first.s1 + taps.s1; across++) {
      const float4 vec4 = read_vec4(x, x_at + pixel_at(x_spacing, p.s0, line_cells[down], pixel_cells[across]) + p.s3);
      sum += vec4 * (line_weights[down] * pixel_weights[across]);
    }
  FINISH_PIXEL(sum, p);
}

/* The end of a transposed convolution. Each pixel of `x` holds what it gives to each tap, `tap_pitch` apart. */
kernel void overlap(int count, int channels, VEC4_SOURCE x, int x_at, WINDOW_PARAMETERS, int tap_pitch,
                    IMAGE_EPILOGUE_PARAMETERS) {
  if (get_global_id(0) >= count) return;
  const int4 p = vec4_of(get_global_id(0), y_size, channels);
  float4 sum = 0.0f;
  for (int down = 0; down < window.s0; down++) {
    const int below = p.s1 + pad.s0 - down * dilation.s0, line = below / stride.s0;
    if (line * stride.s0 != below) continue;
    for (int across = 0; across < window.s1; across++) {
      const int beside = p.s2 + pad.s1 - across * dilation.s1, pixel = beside / stride.s1;
      const int tap = down * window.s1 + across;
      if (pixel * stride.s1 == beside && inside(line, pixel, x_size))
        sum += read_vec4(x, x_at + pixel_at(x_spacing, p.s0, line, pixel) + tap * tap_pitch + p.s3);
    }
  }
  FINISH_PIXEL(sum, p);
}
