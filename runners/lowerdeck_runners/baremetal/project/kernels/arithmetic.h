/* Elementwise arithmetic and comparisons. Integers wrap, and NaNs propagate, as in PyTorch. */
#ifndef LD_ARITHMETIC_H
#define LD_ARITHMETIC_H

#include "walk.h"

/* out, a */
ld_row_function ld_abs_f32, ld_neg_f32, ld_sign_f32, ld_abs_i64, ld_neg_i64, ld_sign_i64;

/* out, a, b */
ld_row_function ld_add_f32, ld_sub_f32, ld_mul_f32, ld_maximum_f32, ld_minimum_f32;
ld_row_function ld_add_i64, ld_sub_i64, ld_mul_i64, ld_maximum_i64, ld_minimum_i64;
ld_row_function ld_div_floor_f32, ld_div_trunc_f32, ld_remainder_f32, ld_fmod_f32, ld_pow_f32;
ld_row_function ld_div_floor_i64, ld_div_trunc_i64, ld_remainder_i64, ld_fmod_i64, ld_pow_i64;
ld_row_function ld_div_f32, ld_atan2_f32;
ld_row_function ld_and_u8, ld_or_u8, ld_xor_u8, ld_and_i64, ld_or_i64, ld_xor_i64;
ld_row_function ld_left_shift_i64, ld_right_shift_i64;

/* bool out, a, b */
ld_row_function ld_eq_f32, ld_ne_f32, ld_lt_f32, ld_le_f32;
ld_row_function ld_eq_i64, ld_ne_i64, ld_lt_i64, ld_le_i64;

#endif
