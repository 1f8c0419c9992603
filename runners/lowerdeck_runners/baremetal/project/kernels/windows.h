/* Convolution and pooling on dense int8 tensors with their channels last. */
#ifndef LD_WINDOWS_H
#define LD_WINDOWS_H

#include "fixed_point.h"

typedef struct {
  int32_t output, input, taps, stride, padding, dilation;
} ld_int8_extent;

typedef struct {
  int32_t batch;
  ld_int8_extent rows, columns;
  int32_t inputs, outputs, groups; /* the channels are those of all groups together */
  int32_t input_zero_point;
  ld_int8_range result;
  /* Every factor is from 0 to 1 and no result is below the zero point, which makes rounding cheaper. */
  int32_t is_rectified;
} ld_int8_layer;

/* The generator packs each group's weights in the order in which they are read. Every four outputs
 * have their biases, then 16 weights of each in turn until the window ends, and then their
 * multipliers and shifts. Zeros fill up both. The biases account for the input's zero point.
 *
 * `buffer` has room for `gathered` windows. If that is 0, each window is one run of the input. */
ld_status ld_packed_convolution(const ld_int8_layer *layer, int8_t *out, const int8_t *x,
                                const int32_t *packed, int8_t *buffer, int32_t gathered);

/* Here every eight outputs have their biases, their weights tap by tap, their multipliers and their
 * shifts. Among the 32-bit numbers, the even channels come first. */
ld_status ld_packed_depthwise(const ld_int8_layer *layer, int8_t *out, const int8_t *x,
                              const int32_t *packed);

/* Padding counts for nothing in either. A mean's ties go away from zero. */
ld_status ld_window_mean(const ld_int8_layer *layer, int8_t *out, const int8_t *x);
ld_status ld_window_max(const ld_int8_layer *layer, int8_t *out, const int8_t *x);

#endif
