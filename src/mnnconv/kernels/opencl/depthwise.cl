/* Convolution of each channel by itself. `w` is [tap][vec4]. An item computes one vec4 of PIXELS neighbouring pixels.

   With SIDE, the window is SIDE x SIDE, undilated, and moves by STEP along a line. The loops then unroll, so that all
   reads are in flight together, and the item's pixels share them. */
kernel void depthwise(int count, int channels, VEC4_SOURCE x, int x_at, WINDOW_PARAMETERS, VEC4_SOURCE w, int w_at,
                      IMAGE_EPILOGUE_PARAMETERS) {
  if (get_global_id(0) >= count) return;
  int4 p = vec4_of(get_global_id(0), (int2)(y_size.s0, (y_size.s1 + PIXELS - 1) / PIXELS), channels);
  p.s2 *= PIXELS;
  const int2 corner = p.s12 * stride - pad;
  const int w_pitch = (channels + 3) & ~3;
  x_at += p.s3;
  w_at += p.s3;
  float4 sums[PIXELS];
  UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = 0.0f;

#ifdef SIDE
  UNROLL for (int down = 0; down < SIDE; down++) {
    float4 cells[(PIXELS - 1) * STEP + SIDE];
    UNROLL for (int i = 0; i < (PIXELS - 1) * STEP + SIDE; i++) {
      cells[i] = 0.0f;
      if (inside(corner.s0 + down, corner.s1 + i, x_size))
        cells[i] = read_vec4(x, x_at + pixel_at(x_spacing, p.s0, corner.s0 + down, corner.s1 + i));
    }
    UNROLL for (int across = 0; across < SIDE; across++) {
      const float4 weight = read_vec4(w, w_at + (down * SIDE + across) * w_pitch);
      UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = mad(cells[i * STEP + across], weight, sums[i]);
    }
  }
#else
  for (int down = 0; down < window.s0; down++)
    for (int across = 0; across < window.s1; across++) {
      const float4 weight = read_vec4(w, w_at + (down * window.s1 + across) * w_pitch);
      UNROLL for (int i = 0; i < PIXELS; i++) {
        const int2 cell = corner + (int2)(down, across) * dilation + (int2)(0, i * stride.s1);
        if (inside(cell.s0, cell.s1, x_size))
          sums[i] = mad(read_vec4(x, x_at + pixel_at(x_spacing, p.s0, cell.s0, cell.s1)), weight, sums[i]);
      }
    }
#endif

  UNROLL for (int i = 0; i < PIXELS; i++)
    if (p.s2 + i < y_size.s1) FINISH_PIXEL(sums[i], p + (int4)(0, 0, i, 0));
}
