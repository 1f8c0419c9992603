/* The integer routines that Debian's libgcc leaves to the ESP8266's ROM. */
#include <stdint.h>

uint64_t __umulsidi3(uint32_t a, uint32_t b) {
  const uint32_t a0 = a & 0xffff, a1 = a >> 16, b0 = b & 0xffff, b1 = b >> 16;
  const uint32_t low = a0 * b0, inner = a1 * b0 + (low >> 16), middle = a0 * b1 + (inner & 0xffff);
  const uint32_t high = a1 * b1 + (inner >> 16) + (middle >> 16);
  return (uint64_t)high << 32 | (middle << 16 | (low & 0xffff));
}

uint64_t __muldi3(uint64_t a, uint64_t b) {
  const uint32_t cross = (uint32_t)(a >> 32) * (uint32_t)b + (uint32_t)a * (uint32_t)(b >> 32);
  return __umulsidi3((uint32_t)a, (uint32_t)b) + ((uint64_t)cross << 32);
}

#define DIVISIONS(unsigned_type, signed_type, suffix)                              \
  unsigned_type __udiv##suffix(unsigned_type a, unsigned_type b) {                 \
    unsigned_type quotient = 0, bit = 1;                                           \
    for (; b && b <= a >> 1; b <<= 1) bit <<= 1;                                   \
    for (; bit; bit >>= 1, b >>= 1) {                                              \
      if (a >= b) a -= b, quotient |= bit;                                         \
    }                                                                              \
    return quotient;                                                               \
  }                                                                                \
  unsigned_type __umod##suffix(unsigned_type a, unsigned_type b) {                 \
    return a - __udiv##suffix(a, b) * b;                                           \
  }                                                                                \
  signed_type __div##suffix(signed_type a, signed_type b) {                        \
    const unsigned_type x = (unsigned_type)a, y = (unsigned_type)b;                \
    const unsigned_type quotient = __udiv##suffix(a < 0 ? -x : x, b < 0 ? -y : y); \
    return (signed_type)((a < 0) != (b < 0) ? -quotient : quotient);               \
  }

DIVISIONS(uint32_t, int32_t, si3)
DIVISIONS(uint64_t, int64_t, di3)
