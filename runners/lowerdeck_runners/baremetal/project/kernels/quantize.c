#include "quantize.h"

#include <math.h>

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

/* A NaN becomes the zero point, as it does in Helium's conversion. */
static inline int32_t quantize(float x, float inverse, ld_encoding e) {
  const float steps = rintf(x * inverse);
  if (fabsf(steps) >= 0x1p31f) return steps < 0 ? e.low : e.high;
  const int64_t q = (int64_t)(isnan(steps) ? 0 : (int32_t)steps) + e.zero_point;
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
