/* The built-in functions of OpenCL C that the modelled kernels use. */

int model_item(void), model_group(int axis);
void model_barrier(void), model_write(size_t cell, float value);
float model_read(size_t cell), expf(float), expm1f(float), erff(float), tanhf(float), sqrtf(float);

#define get_local_id(axis) (size_t)model_item()
#define get_group_id(axis) (size_t)model_group(axis)
#define barrier(fence) model_barrier()

#define vload_half(at, x) model_read((size_t)((x) + (at)))
#define vstore_half(value, at, y) model_write((size_t)((y) + (at)), value)
#define vloada_half4(zero, x) (float4)(vload_half(0, x), vload_half(1, x), vload_half(2, x), vload_half(3, x))
#define vstorea_half4(value, zero, y) ({ const float4 four = value; for (int l = 0; l < 4; l++) vstore_half(four[l], l, y); })

#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define fmax(a, b) ((a) > (b) || (b) != (b) ? (a) : (b))
#define clamp(x, low, high) min(max(x, low), high)
#define mad(a, b, c) ((a) * (b) + (c))
#define native_recip(x) (1.0f / (x))
#define native_divide(a, b) ((a) / (b))
#define rsqrt(x) (1.0f / sqrtf(x))

#define EACH_LANE(function, x)                                                                    \
  ({                                                                                              \
    __auto_type lanes = (x) + 0.0f;                                                               \
    for (int l = 0; l < sizeof lanes / 4; l++) ((float *)&lanes)[l] = function(((float *)&lanes)[l]); \
    lanes;                                                                                        \
  })
#define exp(x) EACH_LANE(expf, x)
#define native_exp exp
#define expm1(x) EACH_LANE(expm1f, x)
#define erf(x) EACH_LANE(erff, x)
#define tanh(x) EACH_LANE(tanhf, x)
#define fabs(x) EACH_LANE(__builtin_fabsf, x)
