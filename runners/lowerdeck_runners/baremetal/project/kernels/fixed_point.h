/* Scales a 32-bit sum to int8 with the two roundings of CMSIS-NN, so that results match its own. */
#ifndef LD_FIXED_POINT_H
#define LD_FIXED_POINT_H

#include "walk.h"

#define LD_INLINE static inline __attribute__((always_inline))

/* The factor multiplier / 2^31 * 2^shift. */
typedef struct {
  int32_t multiplier, shift;
} ld_factor;

typedef struct {
  int32_t zero_point, low, high;
} ld_int8_range;

/* a * b / 2^31, with ties rounded up. */
LD_INLINE int32_t ld_high_product(int32_t a, int32_t b) {
#ifdef LD_NARROW_MULTIPLIER
  const int32_t a_high = a >> 16, a_low = a & 0xFFFF, b_high = b >> 16, b_low = b & 0xFFFF;
  const int32_t first = a_high * b_low + (int32_t)((uint32_t)a_low * (uint32_t)b_low >> 16);
  const int32_t second = a_low * b_high + (first & 0xFFFF);
  const int32_t high = a_high * b_high + (first >> 16) + (second >> 16);
  return high * 2 + (((second & 0xFFFF) + 0x4000) >> 15);
#else
  return (int32_t)(((int64_t)a * b + (1 << 30)) >> 31);
#endif
}

/* The second rounding takes ties away from zero. */
LD_INLINE int32_t ld_scaled(int32_t sum, int32_t multiplier, int32_t shift) {
  if (shift >= 0) {
    const int32_t most = INT32_MAX >> shift;
    sum = sum > most ? most : sum < -most ? -most : sum;
    return ld_high_product((int32_t)((uint32_t)sum << shift), multiplier);
  }
  const int32_t product = ld_high_product(sum, multiplier);
  return (((product + (product >> 31)) >> ~shift) + 1) >> 1;
}

LD_INLINE int8_t ld_narrowed(int32_t steps, ld_int8_range to) {
  const int32_t low = to.low - to.zero_point, high = to.high - to.zero_point;
  steps = steps < low ? low : steps;
  steps = steps > high ? high : steps;
  return (int8_t)(steps + to.zero_point);
}

#ifdef LD_HELIUM
#include <arm_mve.h>

LD_INLINE int32x4_t ld_narrowed_four(int32x4_t steps, ld_int8_range to) {
  const int32x4_t moved = vqaddq_n_s32(steps, to.zero_point);
  return vminq_s32(vmaxq_s32(moved, vdupq_n_s32(to.low)), vdupq_n_s32(to.high));
}
#endif

#endif
