/* Elementwise ops, softmax and products of two computed matrices, in int8. */
#ifndef LD_ROWS_INT8_H
#define LD_ROWS_INT8_H

#include "fixed_point.h"

typedef struct {
  int32_t zero_point[2];
  ld_factor operand[2]; /* only the sum has these: each scales its operand times 2^20 */
  ld_factor factor;
  ld_int8_range result;
} ld_int8_operands;

/* out, a, b; the options are an ld_int8_operands. For the last, the row is one dot product. */
ld_row_function ld_scaled_sum, ld_scaled_product, ld_scaled_dot;
/* out, a, b */
ld_row_function ld_maximum_i8, ld_minimum_i8;
/* out, x; the options are the 256 results, from that of -128 on. */
ld_row_function ld_look_up;
/* out, x, in steps of 1/256 from -128. The options are 256 int32_t: 2^23 times the exponential of
 * each distance below the row's largest value. */
ld_row_function ld_softmax_i8;

#endif
