#include "windows.h"

#include "bytes.h"

#if defined(LD_HELIUM)
#include "windows_helium.h"
#elif defined(LD_DSP)
#include "windows_dsp.h"
#else
#include "windows_portable.h"
#endif

/* Along one axis: the first tap inside the input, how many are, and where that first one is. */
typedef struct {
  int32_t first, count, at;
} span;

LD_INLINE span span_at(const ld_int8_extent *axis, int32_t position) {
  span s = {0, axis->taps, position * axis->stride - axis->padding};
  for (; s.at < 0 && s.count; s.at += axis->dilation) s.first++, s.count--;
  while (s.count && s.at + (s.count - 1) * axis->dilation >= axis->input) s.count--;
  return s;
}

/* Runs its body for each output position, with `p` and with `window` at the first tap inside. */
#define EACH_PATCH(l, x, ...)                                                                     \
  patch p = {.down = l->rows.dilation * l->columns.input * l->inputs,                             \
             .across = l->columns.dilation * l->inputs};                                          \
  for (int32_t n = 0; n < l->batch; n++) {                                                        \
    for (int32_t i = 0; i < l->rows.output; i++) {                                                \
      const span rows = span_at(&l->rows, i);                                                     \
      const int32_t row = (n * l->rows.input + rows.at) * l->columns.input;                       \
      for (int32_t j = 0; j < l->columns.output; j++) {                                           \
        const span columns = span_at(&l->columns, j);                                             \
        p.rows = columns.count ? rows.count : 0, p.columns = columns.count;                       \
        p.first_tap = rows.first * l->columns.taps + columns.first;                               \
        const int8_t *window = p.rows ? x + (row + columns.at) * l->inputs : x;                   \
        __VA_ARGS__                                                                               \
      }                                                                                           \
    }                                                                                             \
  }

/* The inner loops write four outputs at a time, so the last few go through a buffer. */
static void multiply_all(const ld_int8_layer *l, const products *p, int32_t rest, int8_t *out,
                         const int8_t *x) {
  if (p->blocks) multiply(l, p, out, x);
  if (!rest) return;
  const products last = {p->packed + p->blocks * block_words(p->depth), p->depth, 1, 1, 0, 0};
  for (int32_t at = 0; at < p->count; at++) {
    int8_t four[4];
    multiply(l, &last, four, x + at * p->x_step);
    for (int32_t k = 0; k < rest; k++) out[at * p->out_step + 4 * p->blocks + k] = four[k];
  }
}

/* Makes one run of a window, with the zero point for its padding. */
LD_INLINE void gather(const ld_int8_layer *l, const patch *p, int32_t channels, int32_t depth,
                      int8_t *to, const int8_t *window) {
  const int32_t width = l->columns.taps * channels, run = p->columns * channels;
  if (p->rows * run != depth) ld_fill_bytes(to, l->input_zero_point, depth);
  int32_t at = p->first_tap * channels, from = 0;
  if (p->across == channels) {
    for (int32_t i = p->rows; i; i--, at += width, from += p->down) {
      ld_copy_bytes(to + at, window + from, run);
    }
    return;
  }
  for (int32_t i = p->rows; i; i--, at += width, from += p->down) {
    for (int32_t j = 0; j < p->columns; j++) {
      ld_copy_bytes(to + at + j * channels, window + from + j * p->across, channels);
    }
  }
}

static void convolve_gathered(const ld_int8_layer *l, products job, int32_t rest, int8_t *out,
                              const int8_t *x, int8_t *buffer) {
  const int32_t channels = l->inputs / l->groups, room = job.count;
  int32_t filled = 0;
  EACH_PATCH(l, x, {
    gather(l, &p, channels, job.depth, buffer + filled * job.depth, window);
    if (++filled == room) {
      multiply_all(l, &job, rest, out, buffer);
      out += room * l->outputs, filled = 0;
    }
  })
  job.count = filled;
  multiply_all(l, &job, rest, out, buffer);
}

ld_status ld_packed_convolution(const ld_int8_layer *l, int8_t *out, const int8_t *x,
                                const int32_t *packed, int8_t *buffer, int32_t gathered) {
  const int32_t channels = l->inputs / l->groups, outputs = l->outputs / l->groups;
  const int32_t depth = l->rows.taps * l->columns.taps * channels;
  for (int32_t group = 0; group < l->groups; group++, x += channels, out += outputs) {
    products job = {packed, depth, outputs / 4, gathered, depth, l->outputs};
    packed += (outputs + 3) / 4 * block_words(depth);
    if (gathered) {
      convolve_gathered(l, job, outputs % 4, out, x, buffer);
      continue;
    }
    job.count = l->columns.output, job.x_step = l->columns.stride * l->inputs;
    for (int32_t n = 0, done = 0; n < l->batch; n++) {
      for (int32_t i = 0; i < l->rows.output; i++, done += job.count * l->outputs) {
        const int32_t row = n * l->rows.input + i * l->rows.stride;
        multiply_all(l, &job, outputs % 4, out + done, x + row * l->columns.input * l->inputs);
      }
    }
  }
  return LD_OK;
}

/* For the channels past the last whole block, and for all where each input has several outputs. */
__attribute__((noinline)) static void depthwise_rest(const ld_int8_layer *l, patch p, int32_t first,
                                                     int8_t *out, const int8_t *window,
                                                     const int32_t *packed) {
  const int32_t words = depthwise_words(l), multiple = l->outputs / l->inputs;
  for (int32_t channel = first; channel < l->outputs; channel++) {
    const int32_t *block = packed + channel / 8 * words;
    const int8_t *w = (const int8_t *)(block + 8) + channel % 8, *x = window + channel / multiple;
    uint32_t sum = (uint32_t)block[lane_of(channel)];
    for (int32_t i = 0; i < p.rows; i++) {
      for (int32_t j = 0; j < p.columns; j++) {
        const int32_t value = x[i * p.down + j * p.across] - l->input_zero_point;
        sum += (uint32_t)(value * w[8 * (p.first_tap + i * l->columns.taps + j)]);
      }
    }
    out[channel] = finished(l, sum, block + words - 16 + lane_of(channel), 8);
  }
}

ld_status ld_packed_depthwise(const ld_int8_layer *layer, int8_t *out, const int8_t *x,
                              const int32_t *packed) {
  /* A copy, which the compiler knows that no write of an output changes. */
  const ld_int8_layer own = *layer, *l = &own;
  const int32_t whole = l->inputs == l->outputs ? l->outputs / 8 : 0;
  EACH_PATCH(l, x, {
    const int32_t blocks = p.rows ? whole : 0;
    depthwise_blocks(l, &p, blocks, out, window, packed);
    if (8 * blocks < l->outputs) depthwise_rest(layer, p, 8 * blocks, out, window, packed);
    out += l->outputs;
  })
  return LD_OK;
}

#define EACH_TAP(p, tap)                     \
  for (int32_t a = 0; a < (p).rows; a++)     \
    for (int32_t b = 0, tap = a * (p).down; b < (p).columns; b++, tap += (p).across)

LD_INLINE int8_t mean_of(int32_t sum, int32_t count) {
  return (int8_t)((sum > 0 ? sum + count / 2 : sum - count / 2) / count);
}

LD_INLINE void means(const ld_int8_layer *l, const patch *p, int8_t *out, const int8_t *window) {
  int32_t channel = 0;
#ifdef LD_HELIUM
  for (; channel + 4 <= l->inputs; channel += 4) {
    int32x4_t sums = vdupq_n_s32(0);
    EACH_TAP(*p, tap) sums = vaddq_s32(sums, vldrbq_s32(window + tap + channel));
    for (int k = 0; k < 4; k++) out[channel + k] = mean_of(sums[k], p->rows * p->columns);
  }
#endif
  for (; channel < l->inputs; channel++) {
    int32_t sum = 0;
    EACH_TAP(*p, tap) sum += window[tap + channel];
    out[channel] = mean_of(sum, p->rows * p->columns);
  }
}

ld_status ld_window_mean(const ld_int8_layer *l, int8_t *out, const int8_t *x) {
  EACH_PATCH(l, x, {
    if (!p.rows) return LD_KERNEL_FAILED;
    means(l, &p, out, window);
    out += l->inputs;
  })
  return LD_OK;
}

LD_INLINE void largest(const ld_int8_layer *l, const patch *p, int8_t *out, const int8_t *window) {
#ifdef LD_HELIUM
  for (int32_t channel = 0; channel < l->inputs; channel += 16) {
    const mve_pred16_t live = vctp8q((uint32_t)(l->inputs - channel));
    int8x16_t best = vdupq_n_s8((int8_t)l->result.low);
    EACH_TAP(*p, tap) best = vmaxq_s8(best, vldrbq_z_s8(window + tap + channel, live));
    vstrbq_p_s8(out + channel, vminq_s8(best, vdupq_n_s8((int8_t)l->result.high)), live);
  }
#else
  for (int32_t channel = 0; channel < l->inputs; channel++) {
    int32_t best = l->result.low;
    EACH_TAP(*p, tap) best = window[tap + channel] > best ? window[tap + channel] : best;
    out[channel] = (int8_t)(best > l->result.high ? l->result.high : best);
  }
#endif
}

ld_status ld_window_max(const ld_int8_layer *l, int8_t *out, const int8_t *x) {
  EACH_PATCH(l, x, {
    largest(l, &p, out, window);
    out += l->inputs;
  })
  return LD_OK;
}
