/* Squeeze-and-excite in two launches: y = finish(x * gate), gate = second(first(mean of x over the pixels)).

   Both layers are dense, with a bias and an activation. The `pixels` of each image of `x` are `x_pitch` apart. */

#include "squeeze.cl"

#define MAX_SLICES 32

BANDED_KERNEL squeeze(int channels, int pixels, global const real *x, int x_at, int x_pitch, SQUEEZE_PARAMETERS) {
  local float4 shared[GROUP];
  float4 sum = 0.0f;
  x_at += (int)get_group_id(2) * pixels * x_pitch + OWN_CHANNEL;
  if (OWN_CHANNEL < channels) EACH_IN_BAND(pixel, pixels) sum += load_vec4(x, x_at + pixel * x_pitch);
  project(sum, shared, channels, bands, hidden, weights, partial);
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
  float4 gate = 0.0f;
  for (int first = 0; first < vec4s; first += GROUP) {
    const int count = min(vec4s - first, GROUP), slices = min(GROUP / count, MAX_SLICES), slice = item / count;
    const int column = 4 * (first + item - slice * count);
    float4 sum = 0.0f;
    if (slice < slices) {
#pragma unroll 4
      for (int part = slice; part < parts; part += slices)
        sum += load_floats(partial, (image * parts + part) * 4 * vec4s + column);
    }
    shared[item] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < count) {
      for (int other = 1; other < slices; other++) sum += shared[other * count + item];
      sum = clipped(sum / (float)pixels + load_floats(hidden_bias, column), hidden_low, hidden_high);
      shared[item] = first_lanes(activated(sum, hidden_function, hidden_alpha), hidden - column);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = item / CHUNK; i < count; i += WORKERS) {
      const int4 at = min((int4)(0, 1, 2, 3) + 4 * (first + i), (int4)(hidden - 1)) * pitch + channel;
      const float4 values = shared[i];
      gate += values.s0 * load_vec4(weights, at.s0) + values.s1 * load_vec4(weights, at.s1) +
              values.s2 * load_vec4(weights, at.s2) + values.s3 * load_vec4(weights, at.s3);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  gate = over_workers(gate, shared);
  if (item < CHUNK) {
    gate = clipped(gate + load_floats(gate_bias, channel), gate_low, gate_high);
    shared[item] = activated(gate, gate_function, gate_alpha);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  gate = shared[item % CHUNK];
  if (OWN_CHANNEL < channels) EACH_IN_BAND(pixel, pixels) {
    const int row = image * pixels + pixel;
    const float4 gated = load_vec4(x, x_at + row * x_pitch + channel) * gate;
    FINISH(gated, channel, row * y_pitch + channel, row * residual_pitch + channel);
  }
}
