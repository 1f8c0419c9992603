#include "arithmetic.h"

#include <math.h>

#define UNARY(name, type, expression)         \
  LD_ROW(ld_##name) {                         \
    LD_EACH(i) {                              \
      const type a = LD_AT(type, 1, i);       \
      LD_AT(type, 0, i) = (type)(expression); \
    }                                         \
    return LD_OK;                             \
  }
#define GUARDED(name, result, type, guard, expression)         \
  LD_ROW(ld_##name) {                                          \
    LD_EACH(i) {                                               \
      const type a = LD_AT(type, 1, i), b = LD_AT(type, 2, i); \
      if (!(guard)) return LD_DIVISION_BY_ZERO;                \
      LD_AT(result, 0, i) = (result)(expression);              \
    }                                                          \
    return LD_OK;                                              \
  }
#define BINARY(name, type, expression) GUARDED(name, type, type, 1, expression)
#define DIVISION(name, expression) GUARDED(name, int64_t, int64_t, b != 0, expression)
#define COMPARISON(name, operator)                   \
  GUARDED(name##_f32, uint8_t, float, 1, a operator b) \
  GUARDED(name##_i64, uint8_t, int64_t, 1, a operator b)
#define BITWISE(name, operator)            \
  BINARY(name##_u8, uint8_t, a operator b) \
  BINARY(name##_i64, uint64_t, a operator b)

/* Whether a truncated division left a remainder with the sign that flooring does not give. */
#define OVERSHOT(remainder, divisor) ((remainder) != 0 && ((remainder) < 0) != ((divisor) < 0))

/* floorf(a / b) is one too high where the quotient rounds up to a whole number. */
static float floored_quotient(float a, float b) {
  if (b == 0) return a / b;
  const float rest = fmodf(a, b);
  return rintf((a - rest) / b) - (float)OVERSHOT(rest, b);
}

static float floored_remainder(float a, float b) {
  const float rest = fmodf(a, b);
  return OVERSHOT(rest, b) ? rest + b : rest;
}

/* The lowest integer divided by -1 overflows. */
static int64_t quotient(int64_t a, int64_t b) {
  return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}
static int64_t rest_of(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

static uint64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, factor = (uint64_t)base;
  for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, factor *= factor) {
    if (bits & 1) result *= factor;
  }
  return result;
}

UNARY(abs_f32, float, fabsf(a))
UNARY(neg_f32, float, -a)
UNARY(sign_f32, float, (a > 0) - (a < 0))
UNARY(abs_i64, int64_t, a < 0 ? 0 - (uint64_t)a : (uint64_t)a)
UNARY(neg_i64, uint64_t, 0 - a)
UNARY(sign_i64, int64_t, (a > 0) - (a < 0))

BINARY(add_f32, float, a + b)
BINARY(sub_f32, float, a - b)
BINARY(mul_f32, float, a * b)
BINARY(div_f32, float, a / b)
BINARY(maximum_f32, float, a > b || isnan(a) ? a : b)
BINARY(minimum_f32, float, a < b || isnan(a) ? a : b)
BINARY(div_floor_f32, float, floored_quotient(a, b))
BINARY(div_trunc_f32, float, truncf(a / b))
BINARY(remainder_f32, float, floored_remainder(a, b))
BINARY(fmod_f32, float, fmodf(a, b))
BINARY(pow_f32, float, powf(a, b))
BINARY(atan2_f32, float, atan2f(a, b))

BINARY(add_i64, uint64_t, a + b)
BINARY(sub_i64, uint64_t, a - b)
BINARY(mul_i64, uint64_t, a * b)
BINARY(maximum_i64, int64_t, a > b ? a : b)
BINARY(minimum_i64, int64_t, a < b ? a : b)
BINARY(pow_i64, int64_t, power(a, b))
BINARY(left_shift_i64, uint64_t, b < 64 ? a << b : 0)
BINARY(right_shift_i64, int64_t, a >> ((uint64_t)b < 64 ? b : 63))
DIVISION(div_trunc_i64, quotient(a, b))
DIVISION(div_floor_i64, quotient(a, b) - OVERSHOT(rest_of(a, b), b))
DIVISION(fmod_i64, rest_of(a, b))
DIVISION(remainder_i64, rest_of(a, b) + (OVERSHOT(rest_of(a, b), b) ? b : 0))

BITWISE(and, &)
BITWISE(or, |)
BITWISE(xor, ^)

COMPARISON(eq, ==)
COMPARISON(ne, !=)
COMPARISON(lt, <)
COMPARISON(le, <=)
