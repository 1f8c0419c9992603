#include "quantize.h"

#include <math.h>
#include <string.h>

#ifdef LD_HELIUM
#include <arm_mve.h>

static inline int32x4_t quantize_four(float32x4_t x, float inverse, ld_encoding e) {
  const int32x4_t steps = vqaddq_n_s32(vcvtnq_s32_f32(vmulq_n_f32(x, inverse)), e.zero_point);
  return vminq_s32(vmaxq_s32(steps, vdupq_n_s32(e.low)), vdupq_n_s32(e.high));
}

/* Each of these finishes a dense row, four elements at a time, and leaves any other alone. */
#define QUANTIZE_DENSE(type, store)                                                      \
  if (row->step[0] == sizeof(type) && row->step[1] == sizeof(float)) {                   \
    for (int32_t i = 0; i < row->count; i += 4) {                                        \
      const mve_pred16_t live = vctp32q((uint32_t)(row->count - i));                     \
      const float32x4_t x = vldrwq_z_f32((const float *)row->start[1] + i, live);        \
      store((void *)((type *)row->start[0] + i), quantize_four(x, inverse, e), live);    \
    }                                                                                    \
    return LD_OK;                                                                        \
  }
#define DEQUANTIZE_DENSE(type, load)                                                     \
  if (sizeof(type) < 4 && row->step[0] == sizeof(float) && row->step[1] == sizeof(type)) { \
    for (int32_t i = 0; i < row->count; i += 4) {                                        \
      const mve_pred16_t live = vctp32q((uint32_t)(row->count - i));                     \
      const int32x4_t q = (int32x4_t)load((const type *)row->start[1] + i, live);        \
      const float32x4_t steps = vcvtq_f32_s32(vsubq_n_s32(q, e.zero_point));             \
      vstrwq_p_f32((float *)row->start[0] + i, vmulq_n_f32(steps, e.scale), live);       \
    }                                                                                    \
    return LD_OK;                                                                        \
  }
#else
#define QUANTIZE_DENSE(type, store)
#define DEQUANTIZE_DENSE(type, load)
#endif

static inline uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

/* Rounds x * inverse to a whole number without the C library, or returns 0 if it cannot. */
static inline int rounded_quickly(float x, float inverse, int32_t *steps) {
#ifdef LD_NARROW_MULTIPLIER
  /* Such a core has no float either. `product` is the top half of that of the two fractions. */
  const uint32_t a = bits_of(x), b = bits_of(inverse), a_exponent = a >> 23 & 255;
  const uint32_t a_high = (a >> 12 & 0x7FF) | 0x800, b_high = (b >> 12 & 0x7FF) | 0x800;
  const uint32_t middle = a_high * (b & 0xFFF) + (a & 0xFFF) * b_high;
  const uint32_t product = a_high * b_high + ((middle + ((a & 0xFFF) * (b & 0xFFF) >> 12)) >> 12);
  const int32_t shift = 276 - (int32_t)(a_exponent + (b >> 23));
  if (shift < 4 || a_exponent == 255 || (b >> 23) - 1 > 240) return 0;
  *steps = 0;
  if (shift > 25) return 1;
  /* Beside a tie, it matters that the product is rounded to a float first. */
  const uint32_t raised = product + (1u << (shift - 1));
  if (((raised + 1) & ((1u << shift) - 1)) < 2) return 0;
  *steps = a >> 31 ? -(int32_t)(raised >> shift) : (int32_t)(raised >> shift);
  return 1;
#else
  /* Adding a number with no bits to spare makes the processor round. */
  const float product = x * inverse;
  if (!(fabsf(product) < 0x1p22f)) return 0;
  *steps = (int32_t)(bits_of(product + 0x1.8p23f) - bits_of(0x1.8p23f));
  return 1;
#endif
}

/* A NaN becomes the zero point, as it does in Helium's conversion. */
static inline int32_t quantize(float x, float inverse, ld_encoding e) {
  int32_t whole;
  if (!rounded_quickly(x, inverse, &whole)) {
    const float steps = rintf(x * inverse);
    if (fabsf(steps) >= 0x1p31f) return steps < 0 ? e.low : e.high;
    whole = isnan(steps) ? 0 : (int32_t)steps;
  }
  const int64_t q = (int64_t)whole + e.zero_point;
  return q < e.low ? e.low : q > e.high ? e.high : (int32_t)q;
}

/* `wide` holds the difference of two quantized values. */
#define QUANTIZERS(suffix, type, wide, load, store)                                       \
  LD_ROW(ld_quantize_per_tensor_##suffix) {                                               \
    const ld_encoding e = *(const ld_encoding *)row->options;                             \
    const float inverse = 1 / e.scale;                                                    \
    QUANTIZE_DENSE(type, store)                                                           \
    LD_EACH(i) LD_AT(type, 0, i) = (type)quantize(LD_AT(float, 1, i), inverse, e);        \
    return LD_OK;                                                                         \
  }                                                                                       \
  LD_ROW(ld_dequantize_per_tensor_##suffix) {                                             \
    const ld_encoding e = *(const ld_encoding *)row->options;                             \
    DEQUANTIZE_DENSE(type, load)                                                          \
    LD_EACH(i) LD_AT(float, 0, i) = (float)((wide)LD_AT(type, 1, i) - e.zero_point) * e.scale; \
    return LD_OK;                                                                         \
  }                                                                                       \
  LD_ROW(ld_quantize_per_channel_##suffix) {                                              \
    ld_encoding e = *(const ld_encoding *)row->options;                                   \
    LD_EACH(i) {                                                                          \
      e.zero_point = LD_AT(int32_t, 3, i);                                                \
      LD_AT(type, 0, i) = (type)quantize(LD_AT(float, 1, i), 1 / LD_AT(float, 2, i), e);  \
    }                                                                                     \
    return LD_OK;                                                                         \
  }                                                                                       \
  LD_ROW(ld_dequantize_per_channel_##suffix) {                                            \
    LD_EACH(i) {                                                                          \
      const wide steps = (wide)LD_AT(type, 1, i) - LD_AT(int32_t, 3, i);                  \
      LD_AT(float, 0, i) = (float)steps * LD_AT(float, 2, i);                             \
    }                                                                                     \
    return LD_OK;                                                                         \
  }

QUANTIZERS(i8, int8_t, int32_t, vldrbq_z_s32, vstrbq_p_s32)
QUANTIZERS(u8, uint8_t, int32_t, vldrbq_z_u32, vstrbq_p_s32)
QUANTIZERS(i16, int16_t, int32_t, vldrhq_z_s32, vstrhq_p_s32)
QUANTIZERS(u16, uint16_t, int32_t, vldrhq_z_u32, vstrhq_p_s32)
QUANTIZERS(i32, int32_t, int64_t, vldrwq_z_s32, vstrwq_p_s32)
