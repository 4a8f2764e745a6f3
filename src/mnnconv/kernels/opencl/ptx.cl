/* The instructions of NVIDIA's matrix units, from compute capability 8.0 on. Its compiler takes them as inline PTX.

   A warp is 32 neighbouring items, its lanes, which execute each of these together. A uint holds a pair of halves.
   Of an 8 x 8 matrix, lane l holds row l / 4 and the columns 2 * (l % 4) and the next. */

/* A copy is several times slower unless it fills whole lines of 128 bytes. */
#define LOCAL_TILES(name, bytes) local uint4 name[(bytes) / 16] __attribute__((aligned(128)))
#define local_address(pointer) ((uint)(size_t)(pointer))

/* Start to copy a chunk of CHUNK halves, of which all but the first `count` become zeros. Of a chunk of eight, it is
   all or none, which takes fewer instructions. */
INLINE void copy_chunk(local half *to, global const half *from, int count) {
#if CHUNK == 8
  __asm__ volatile("{ .reg .pred none; setp.eq.s32 none, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, none; }"
                   :: "r"(local_address(to)), "l"(from), "r"(count) : "memory");
#else
  __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                   :: "r"(local_address(to)), "l"(from), "r"(2 * count) : "memory");
#endif
}

/* An item's copies since the last commit make a batch. It can wait for all but its `pending` latest batches. */
#define commit_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define await_copies(pending) __asm__ volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")

/* Four 8 x 8 matrices, to which the lanes give one row each. */
INLINE uint4 load_matrices(local const half *row) {
  uint a, b, c, d;
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(local_address(row)) : "memory");
  return (uint4)(a, b, c, d);
}

INLINE uint4 load_transposed(local const half *row) {
  uint a, b, c, d;
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(local_address(row)) : "memory");
  return (uint4)(a, b, c, d);
}

/* sums + x @ w. The 16 x 16 `x` is its upper left, lower left, upper right and lower right matrix. The 16 x 8 `w` is
   its upper and lower matrix, each transposed. The 16 x 8 `sums` are the upper and lower matrix, in floats. */
INLINE float4 multiply_add(uint4 x, uint2 w, float4 sums) {
  float a = sums.s0, b = sums.s1, c = sums.s2, d = sums.s3;
  __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                   "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
               : "r"(x.s0), "r"(x.s1), "r"(x.s2), "r"(x.s3), "r"(w.s0), "r"(w.s1));
  return (float4)(a, b, c, d);
}

/* The `value` of the lane whose number differs from this one's in `bits`. */
INLINE float from_lane(float value, int bits) {
  float other;
  __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(bits));
  return other;
}
