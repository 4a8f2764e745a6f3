/* Stands in for the kernels' ptx.cl, by way of model.c. */

#undef UNROLL
#define UNROLL

local uint4 *model_memory(void);
void model_copy(local half *to, global const half *from, int count, int size), model_commit(void), model_await(int pending);
void model_load(uint4 *matrices, local const half *row, int transposed), model_multiply(float4 *sums, const uint8 *factors);
float model_shuffle(float value, int bits);

#define LOCAL_TILES(name, bytes) local uint4 *const name = model_memory()
#define copy_chunk(to, from, count) model_copy(to, from, CHUNK == 8 && (count) ? 8 : (count), CHUNK)
#define commit_copies model_commit
#define await_copies model_await
#define load_matrices(row) ({ uint4 matrices; model_load(&matrices, row, false); matrices; })
#define load_transposed(row) ({ uint4 matrices; model_load(&matrices, row, true); matrices; })
#define from_lane model_shuffle

INLINE float4 multiply_add(uint4 x, uint2 w, float4 sums) {
  const uint8 factors = (uint8)(x, w, w);
  model_multiply(&sums, &factors);
  return sums;
}

INLINE uint to_halves(float2 pair) {
  uint halves;
  for (int i = 0; i < 2; i++) vstore_half(pair[i], i, (half *)&halves);
  return halves;
}

INLINE uint2 narrowed(float4 v) { return (uint2)(to_halves(v.lo), to_halves(v.hi)); }
INLINE float4 widened(uint2 halves) { return vloada_half4(0, (half *)&halves); }
