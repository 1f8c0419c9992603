#include "functions.h"

#include <math.h>

#define OPTION(index) (((const float *)row->options)[index])
#define FUNCTION(name, expression)        \
  LD_ROW(ld_##name##_f32) {               \
    LD_EACH(i) {                          \
      const float x = LD_AT(float, 1, i); \
      LD_AT(float, 0, i) = (expression);  \
    }                                     \
    return LD_OK;                         \
  }
#define FROM_LIBM(name) FUNCTION(name, name##f(x))

FROM_LIBM(floor)
FROM_LIBM(ceil)
FROM_LIBM(trunc)
FROM_LIBM(sqrt)
FROM_LIBM(exp)
FROM_LIBM(expm1)
FROM_LIBM(log)
FROM_LIBM(log10)
FROM_LIBM(log1p)
FROM_LIBM(sin)
FROM_LIBM(cos)
FROM_LIBM(tan)
FROM_LIBM(asin)
FROM_LIBM(acos)
FROM_LIBM(atan)
FROM_LIBM(sinh)
FROM_LIBM(cosh)
FROM_LIBM(tanh)
FROM_LIBM(asinh)
FROM_LIBM(acosh)
FROM_LIBM(atanh)
FROM_LIBM(erf)

/* newlib's log2f is a quotient of logarithms, which misses whole results for powers of two. */
static float exact_log2(float x) {
  int exponent = 0;
  const float fraction = frexpf(x, &exponent);
  return fraction == 0.5f ? (float)(exponent - 1) : log2f(x);
}

FUNCTION(log2, exact_log2(x))
FUNCTION(round, rintf(x))
FUNCTION(rsqrt, 1 / sqrtf(x))
FUNCTION(reciprocal, 1 / x)
FUNCTION(sigmoid, 1 / (1 + expf(-x)))
FUNCTION(gelu, 0.5f * x * (1 + erff(x * 0.70710678f)))
FUNCTION(gelu_tanh, 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x))))
FUNCTION(leaky_relu, x > 0 ? x : x * OPTION(0))
FUNCTION(elu, OPTION(1) * (x > 0 ? x : OPTION(0) * expm1f(x * OPTION(2))))
