/* Activations, and other float functions of one operand: out, x. */
#ifndef LD_FUNCTIONS_H
#define LD_FUNCTIONS_H

#include "walk.h"

ld_row_function ld_floor_f32, ld_ceil_f32, ld_round_f32, ld_trunc_f32;
ld_row_function ld_sqrt_f32, ld_rsqrt_f32, ld_reciprocal_f32;
ld_row_function ld_exp_f32, ld_expm1_f32, ld_log_f32, ld_log2_f32, ld_log10_f32, ld_log1p_f32;
ld_row_function ld_sin_f32, ld_cos_f32, ld_tan_f32, ld_asin_f32, ld_acos_f32, ld_atan_f32;
ld_row_function ld_sinh_f32, ld_cosh_f32, ld_tanh_f32, ld_asinh_f32, ld_acosh_f32, ld_atanh_f32;
ld_row_function ld_erf_f32, ld_sigmoid_f32, ld_gelu_f32, ld_gelu_tanh_f32;
/* The options are an array of floats: the slope; and alpha, scale and input scale. */
ld_row_function ld_leaky_relu_f32, ld_elu_f32;

#endif
