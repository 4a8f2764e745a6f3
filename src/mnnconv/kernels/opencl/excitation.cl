/* Squeeze-and-excite in two launches: y = finish(x * gate), gate = second(first(mean of x over the pixels)).

   Both layers are dense, with a bias and an activation. The `pixels` of each image of `x` are `x_pitch` apart. */

#include "squeeze.cl"

#define MAX_SLICES 16
#define AT_ONCE 4 /* parts that an item has in flight */

INLINE void read_rows(float4 *factors, int vec4, int hidden, int pitch, global const real *restrict weights, int channel) {
  UNROLL for (int lane = 0; lane < 4; lane++)
    factors[lane] = load_vec4(weights, min(4 * vec4 + lane, hidden - 1) * pitch + channel);
}

BANDED_KERNEL squeeze(int channels, int pixels, global const real *x, int x_at, int x_pitch, SQUEEZE_PARAMETERS) {
  local float4 shared[GROUP];
  float4 sum = 0.0f, column[CHUNK];
  read_column(column, get_local_id(0), hidden, weights);
  x_at += (int)get_group_id(2) * pixels * x_pitch + OWN_CHANNEL;
  if (OWN_CHANNEL < channels) EACH_IN_BAND(pixel, pixels) sum += load_vec4(x, x_at + pixel * x_pitch);
  project(sum, column, shared, channels, bands, hidden, weights, partial);
}

/* Every work-group finishes the first layer from the image's `parts`, and computes the gate of its own channels.
   `weights` is [hidden][channel]. */
BANDED_KERNEL excite(int channels, int pixels, global const real *x, int x_at, int x_pitch, int bands, int hidden,
                     int parts, global const float *partial, global const float *hidden_bias, float hidden_low,
                     float hidden_high, int hidden_function, float hidden_alpha, global const real *restrict weights,
                     global const float *gate_bias, float gate_low, float gate_high, int gate_function,
                     float gate_alpha, IMAGE_EPILOGUE_PARAMETERS) {
  local float4 shared[GROUP];
  const int item = get_local_id(0), image = get_group_id(2), vec4s = (hidden + 3) >> 2, pitch = (channels + 3) & ~3;
  const int channel = min(OWN_CHANNEL, pitch - 4);
  const float4 bias = load_floats(gate_bias, channel);
  float4 own = load_vec4(x, x_at + (image * pixels + min(FIRST_IN_BAND, pixels - 1)) * x_pitch + channel);
  float4 gate = 0.0f, factors[4];
  for (int first = 0; first < vec4s; first += GROUP) {
    const uint count = min(vec4s - first, GROUP);
    const int slices = min((int)(GROUP / count), MAX_SLICES), slice = (uint)item / count;
    const int column = 4 * (first + item - slice * (int)count);
    const float4 shift = load_floats(hidden_bias, column);
    read_rows(factors, first + WORKER, hidden, pitch, weights, channel);
    float4 sum = 0.0f;
    for (int part = slice < slices ? slice : parts; part < parts; part += AT_ONCE * slices) {
      float4 terms[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        terms[i] = load_floats(partial, (image * parts + min(part + i * slices, parts - 1)) * 4 * vec4s + column);
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (part + i * slices < parts) sum += terms[i];
    }
    shared[item] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0) {
      UNROLL for (int other = 1; other < MAX_SLICES; other++)
        if (other < slices) sum += shared[other * (int)count + item];
      sum = clipped(sum * (1.0f / pixels) + shift, hidden_low, hidden_high);
      shared[item] = first_lanes(activated(sum, hidden_function, hidden_alpha), hidden - column);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = WORKER; i < (int)count; i += WORKERS) {
      if (i != WORKER) read_rows(factors, first + i, hidden, pitch, weights, channel);
      const float4 values = shared[i];
      gate += values.s0 * factors[0] + values.s1 * factors[1] + values.s2 * factors[2] + values.s3 * factors[3];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  gate = over_workers(gate, shared);
  if (item < CHUNK) shared[item] = activated(clipped(gate + bias, gate_low, gate_high), gate_function, gate_alpha);
  barrier(CLK_LOCAL_MEM_FENCE);
  gate = shared[item % CHUNK];
  if (OWN_CHANNEL < channels) EACH_IN_BAND(pixel, pixels) {
    const int row = image * pixels + pixel;
    const float4 gated = own * gate;
    if (pixel + bands * WORKERS < pixels) own = load_vec4(x, x_at + (row + bands * WORKERS) * x_pitch + channel);
    FINISH(gated, channel, row * y_pitch + channel, row * residual_pitch + channel);
  }
}
