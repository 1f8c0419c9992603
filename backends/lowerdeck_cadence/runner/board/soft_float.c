/* The IEEE 754 routines that Debian's libgcc leaves to the ESP8266's ROM. Ties go to even. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#define NAME(name) name##_single
#define REAL float
#define BITS uint32_t
#define FRACTION 23
#define LEADING_ZEROS __builtin_clz
#include "soft_format.h"

#define NAME(name) name##_double
#define REAL double
#define BITS uint64_t
#define FRACTION 52
#define LEADING_ZEROS __builtin_clzll
#include "soft_format.h"

float __addsf3(float a, float b) { return add_single(a, b, 0); }
float __subsf3(float a, float b) { return add_single(a, b, 1); }
float __mulsf3(float a, float b) { return multiply_single(a, b); }
float __floatunsisf(uint32_t a) { return from_integer_single(0, a); }
float __floatsisf(int32_t a) { return from_integer_single(a < 0, a < 0 ? -(uint32_t)a : (uint32_t)a); }
uint32_t __fixunssfsi(float a) { return (uint32_t)to_integer_single(a); }

double __adddf3(double a, double b) { return add_double(a, b, 0); }
double __subdf3(double a, double b) { return add_double(a, b, 1); }
double __muldf3(double a, double b) { return multiply_double(a, b); }
double __floatunsidf(uint32_t a) { return from_integer_double(0, a); }
double __floatsidf(int32_t a) { return from_integer_double(a < 0, a < 0 ? -(uint32_t)a : (uint32_t)a); }
uint32_t __fixunsdfsi(double a) { return (uint32_t)to_integer_double(a); }
int32_t __fixdfsi(double a) { return (int32_t)to_integer_double(a); }

double __divdf3(double x, double y) {
  const number_double a = unpack_double(x), b = unpack_double(y);
  const int sign = a.sign ^ b.sign;
  if (a.kind == NOT_A_NUMBER || b.kind == NOT_A_NUMBER || (a.kind == b.kind && a.kind != FINITE)) {
    return special_double(0, NOT_A_NUMBER);
  }
  if (a.kind == INFINITE || b.kind == ZERO) return special_double(sign, INFINITE);
  if (a.kind == ZERO || b.kind == INFINITE) return special_double(sign, ZERO);
  uint64_t rest = a.digits, quotient = 0;
  for (int bit = 0; bit < 63; bit++, rest <<= 1) {
    quotient <<= 1;
    if (rest >= b.digits) rest -= b.digits, quotient |= 1;
  }
  return pack_double(sign, a.exponent - b.exponent, quotient | (rest != 0));
}

double __extendsfdf2(float x) {
  const number_single a = unpack_single(x);
  if (a.kind != FINITE) return special_double(a.sign, a.kind);
  return pack_double(a.sign, a.exponent, (uint64_t)a.digits << 32);
}

float __truncdfsf2(double x) {
  const number_double a = unpack_double(x);
  if (a.kind != FINITE) return special_single(a.sign, a.kind);
  return pack_single(a.sign, a.exponent, (uint32_t)(a.digits >> 32) | ((uint32_t)a.digits != 0));
}
