/* The two transforms around the products of a Winograd convolution with a 3 x 3 window.

   TILE x TILE input pixels give STEP x STEP outputs. BT [TILE][TILE] and AT [STEP][TILE] are the matrices' elements.
   Transformed data is [TILE * TILE][tile][vec4], with `count` vec4s in each of those matrices. An item makes one line
   of one vec4 of a tile, and the second dimension of the range says which. */

#define STEP (TILE - 2)
constant float input_matrix[TILE * TILE] = {BT};
constant float output_matrix[STEP * TILE] = {AT};

/* y = Bt x B */
kernel void transform_input(int count, int channels, int2 tiles, VEC4_SOURCE x, int x_at, int4 x_spacing, int2 x_size,
                            int2 pad, global real *y, int y_at) {
  const int index = get_global_id(0), line = get_global_id(1);
  if (index >= count) return;
  const int4 p = vec4_of(index, tiles, channels);
  const int2 corner = p.s12 * STEP - pad;
  float4 mixed[TILE];
  UNROLL for (int across = 0; across < TILE; across++) {
    mixed[across] = 0.0f;
    UNROLL for (int down = 0; down < TILE; down++) {
      float4 cell = 0.0f;
      if (inside(corner.s0 + down, corner.s1 + across, x_size))
        cell = read_vec4(x, x_at + pixel_at(x_spacing, p.s0, corner.s0 + down, corner.s1 + across) + p.s3);
      mixed[across] += input_matrix[line * TILE + down] * cell;
    }
  }
  UNROLL for (int i = 0; i < TILE; i++) {
    float4 sum = 0.0f;
    UNROLL for (int j = 0; j < TILE; j++) sum += input_matrix[i * TILE + j] * mixed[j];
    write_vec4(y, y_at + 4 * ((line * TILE + i) * count + index), sum);
  }
}

/* y = finish(At x A) */
kernel void transform_output(int count, int channels, int2 tiles, VEC4_SOURCE x, int x_at, IMAGE_EPILOGUE_PARAMETERS) {
  const int index = get_global_id(0), line = get_global_id(1);
  const int4 p = vec4_of(index, tiles, channels) * (int4)(1, STEP, STEP, 1) + (int4)(0, line, 0, 0);
  if (index >= count || p.s1 >= y_size.s0) return;
  float4 mixed[TILE];
  UNROLL for (int across = 0; across < TILE; across++) {
    mixed[across] = 0.0f;
    UNROLL for (int down = 0; down < TILE; down++) {
      const float4 cell = read_vec4(x, x_at + 4 * ((down * TILE + across) * count + index));
      mixed[across] += output_matrix[line * TILE + down] * cell;
    }
  }
  UNROLL for (int i = 0; i < STEP; i++) {
    float4 sum = 0.0f;
    UNROLL for (int j = 0; j < TILE; j++) sum += output_matrix[i * TILE + j] * mixed[j];
    if (p.s2 + i < y_size.s1) FINISH_PIXEL(sum, p + (int4)(0, 0, i, 0));
  }
}
