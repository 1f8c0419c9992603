#include "products.h"

#ifdef LD_HELIUM
#include <arm_mve.h>

static inline uint32x4_t lane_offsets(int32_t step) {
  return vmulq_n_u32(vidupq_n_u32(0, 1), (uint32_t)step);
}

/* `dense` is a constant, so that each caller gets a loop with plain loads or one with gathers. */
static inline float32x4_t load(const char *from, uint32x4_t offsets, mve_pred16_t live, int dense) {
  return dense ? vldrwq_z_f32((const float *)from, live)
               : vldrwq_gather_offset_z_f32((const float *)from, offsets, live);
}

static inline float dot(const ld_row *restrict row, int dense) {
  const uint32x4_t in_a = lane_offsets(row->step[1]), in_b = lane_offsets(row->step[2]);
  float32x4_t sums = vdupq_n_f32(0);
  for (int32_t i = 0; i < row->count; i += 4) {
    const mve_pred16_t live = vctp32q((uint32_t)(row->count - i));
    sums = vfmaq_f32(sums, load(LD_ADDRESS(1, i), in_a, live, dense),
                     load(LD_ADDRESS(2, i), in_b, live, dense));
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

LD_ROW(ld_multiply_add_f32) {
  if (row->step[0] == 0) {
    LD_AT(float, 0, 0) += row->step[1] == 4 && row->step[2] == 4 ? dot(row, 1) : dot(row, 0);
  } else if (row->step[0] == 4 && row->step[1] == 4 && row->step[2] == 0) {
    float *out = (float *)row->start[0];
    const float *a = (const float *)row->start[1], b = LD_AT(float, 2, 0);
    for (int32_t left = row->count; left > 0; left -= 4, out += 4, a += 4) {
      const mve_pred16_t live = vctp32q((uint32_t)left);
      vstrwq_p_f32(out, vfmaq_n_f32(vldrwq_z_f32(out, live), vldrwq_z_f32(a, live), b), live);
    }
  } else {
    const uint32x4_t in_out = lane_offsets(row->step[0]);
    const uint32x4_t in_a = lane_offsets(row->step[1]), in_b = lane_offsets(row->step[2]);
    for (int32_t i = 0; i < row->count; i += 4) {
      const mve_pred16_t live = vctp32q((uint32_t)(row->count - i));
      const float32x4_t sums =
          vfmaq_f32(load(LD_ADDRESS(0, i), in_out, live, 0), load(LD_ADDRESS(1, i), in_a, live, 0),
                    load(LD_ADDRESS(2, i), in_b, live, 0));
      vstrwq_scatter_offset_p_f32((float *)LD_ADDRESS(0, i), in_out, sums, live);
    }
  }
  return LD_OK;
}
#else
LD_ROW(ld_multiply_add_f32) {
  if (row->step[0] == 0) {
    float sum = 0;
    LD_EACH(i) sum += LD_AT(float, 1, i) * LD_AT(float, 2, i);
    LD_AT(float, 0, 0) += sum;
  } else {
    LD_EACH(i) LD_AT(float, 0, i) += LD_AT(float, 1, i) * LD_AT(float, 2, i);
  }
  return LD_OK;
}
#endif

LD_ROW(ld_multiply_add_i64) {
  LD_EACH(i) LD_AT(uint64_t, 0, i) += LD_AT(uint64_t, 1, i) * LD_AT(uint64_t, 2, i);
  return LD_OK;
}

enum { CHANNEL_AXES = 4, SPACE_AXES = 3, AXES = CHANNEL_AXES + SPACE_AXES };

/* Drops axes of size one, joins those that run on in memory, and makes the longest the row. */
static int simplify(ld_axis *axes) {
  int rank = 0, longest = 0;
  for (int k = 0; k < AXES; k++) {
    ld_axis axis = axes[k];
    if (axis.size == 1) continue;
    int joins = rank > 0;
    for (int operand = 0; joins && operand < 3; operand++) {
      joins = axes[rank - 1].step[operand] == axis.size * axis.step[operand];
    }
    if (joins) axis.size *= axes[--rank].size;
    axes[rank++] = axis;
    if (axis.size >= axes[longest].size) longest = rank - 1;
  }
  if (rank == 0) return 1;
  const ld_axis row = axes[longest];
  axes[longest] = axes[rank - 1];
  axes[rank - 1] = row;
  return rank;
}

/* Adds one tap's share to every position at which it lies inside the fine tensor. */
static ld_status add_tap(const ld_convolution *layer, int32_t tap, char *out, const char *x,
                         const char *weight) {
  const int fine = layer->transposed ? 0 : 1, coarse = 1 - fine;
  ptrdiff_t offset[3] = {0};
  ld_axis axes[AXES];
  for (int k = 0; k < CHANNEL_AXES; k++) axes[k] = layer->channels[k];
  for (int k = 0; k < SPACE_AXES; k++) {
    const ld_window_axis *w = &layer->space[k];
    const int32_t t = tap % w->taps, shift = t * w->dilation - w->padding;
    const int32_t first = shift < 0 ? (w->stride - 1 - shift) / w->stride : 0;
    const int32_t reach = (w->fine - shift + w->stride - 1) / w->stride;
    ld_axis axis = {(reach < w->coarse ? reach : w->coarse) - first, {0}};
    if (axis.size <= 0) return LD_OK;
    axis.step[coarse] = w->step[coarse];
    axis.step[fine] = w->step[fine] * w->stride;
    axes[CHANNEL_AXES + k] = axis;
    offset[coarse] += (ptrdiff_t)first * w->step[coarse];
    offset[fine] += (ptrdiff_t)(first * w->stride + shift) * w->step[fine];
    offset[2] += (ptrdiff_t)t * w->step[2];
    tap /= w->taps;
  }
  return ld_walk(ld_multiply_add_f32, axes, simplify(axes), out + offset[0], x + offset[1],
                 weight + offset[2], NULL, NULL);
}

ld_status ld_convolution_f32(const ld_convolution *layer, float *out, const float *x,
                             const float *weight) {
  const int32_t taps = layer->space[0].taps * layer->space[1].taps * layer->space[2].taps;
  for (int32_t tap = 0; tap < taps; tap++) {
    LD_TRY(add_tap(layer, tap, (char *)out, (const char *)x, (const char *)weight));
  }
  return LD_OK;
}
