/* Kernels whose row is the whole axis that they reduce, scan or normalize. */
#ifndef LD_REDUCTIONS_H
#define LD_REDUCTIONS_H

#include "walk.h"

/* out, x */
ld_row_function ld_sum_f32, ld_prod_f32, ld_amax_f32, ld_amin_f32, ld_cumsum_f32;
ld_row_function ld_sum_i64, ld_prod_i64, ld_amax_i64, ld_amin_i64, ld_cumsum_i64;
ld_row_function ld_mean_f32, ld_softmax_f32, ld_log_softmax_f32, ld_any_u8;
/* out, x; the option is the float divisor. */
ld_row_function ld_variance_f32;
/* out, x, and out again: the mean and the reciprocal deviation. The option is a float epsilon. */
ld_row_function ld_normalize_f32;

typedef struct {
  int32_t count;
  int32_t largest;
} ld_ranking;

/* The best values in order, x, and out again: their int64 positions. Earlier ones win ties. */
ld_row_function ld_rank_f32, ld_rank_i64;

#endif
