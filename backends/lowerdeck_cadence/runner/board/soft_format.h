/* Arithmetic in one floating-point format. soft_float.c includes this once for each. */
#ifndef SOFT_KINDS
#define SOFT_KINDS
enum { FINITE, ZERO, INFINITE, NOT_A_NUMBER };
#endif

#define WIDTH ((int)sizeof(BITS) * 8)
#define POINT (WIDTH - 2)
#define SPARE (POINT - FRACTION)
#define TOP_EXPONENT ((1 << (WIDTH - 1 - FRACTION)) - 1)
#define BIAS (TOP_EXPONENT / 2)
#define ONE ((BITS)1)

/* A finite number is digits * 2^(exponent - POINT), with bit POINT its highest. */
typedef struct {
  int kind, sign, exponent;
  BITS digits;
} NAME(number);

typedef union {
  BITS bits;
  REAL real;
} NAME(stored);

/* The lowest bit remembers whether any that were lost were set. */
INLINE BITS NAME(shifted)(BITS digits, int by) {
  return by >= WIDTH ? digits != 0 : digits >> by | ((digits & ((ONE << by) - 1)) != 0);
}

INLINE NAME(number) NAME(unpack)(REAL real) {
  const BITS bits = (NAME(stored)){.real = real}.bits, fraction = bits & ((ONE << FRACTION) - 1);
  const int field = (int)(bits >> FRACTION) & TOP_EXPONENT;
  NAME(number) x = {FINITE, (int)(bits >> (WIDTH - 1)), field - BIAS, fraction << SPARE};
  if (field == TOP_EXPONENT) {
    x.kind = fraction ? NOT_A_NUMBER : INFINITE;
  } else if (field) {
    x.digits |= ONE << POINT;
  } else if (fraction) {
    const int by = LEADING_ZEROS(x.digits) - 1;
    x.digits <<= by, x.exponent += 1 - by;
  } else {
    x.kind = ZERO;
  }
  return x;
}

INLINE REAL NAME(special)(int sign, int kind) {
  BITS bits = kind == ZERO ? 0 : (BITS)TOP_EXPONENT << FRACTION;
  bits |= kind == NOT_A_NUMBER ? ONE << (FRACTION - 1) : 0;
  return (NAME(stored)){bits | (BITS)sign << (WIDTH - 1)}.real;
}

INLINE REAL NAME(pack)(int sign, int exponent, BITS digits) {
  if (!digits) return NAME(special)(sign, ZERO);
  const int by = LEADING_ZEROS(digits) - 1;
  digits = by < 0 ? NAME(shifted)(digits, 1) : digits << by;
  int field = exponent - by + BIAS;
  if (field >= TOP_EXPONENT) return NAME(special)(sign, INFINITE);
  if (field < 1) digits = NAME(shifted)(digits, 1 - field), field = 1;
  digits = (digits + (ONE << (SPARE - 1)) - 1 + (digits >> SPARE & 1)) >> SPARE;
  /* The hidden bit, or a carry out of it, completes the exponent. */
  return (NAME(stored)){(((BITS)(field - 1) << FRACTION) + digits) | (BITS)sign << (WIDTH - 1)}.real;
}

static REAL NAME(add)(REAL x, REAL y, int subtract) {
  NAME(number) a = NAME(unpack)(x), b = NAME(unpack)(y);
  b.sign ^= subtract;
  if (a.kind >= INFINITE || b.kind >= INFINITE) {
    const int undefined = a.kind == NOT_A_NUMBER || b.kind == NOT_A_NUMBER ||
                          (a.kind == b.kind && a.sign != b.sign);
    return NAME(special)(a.kind == INFINITE ? a.sign : b.sign, undefined ? NOT_A_NUMBER : INFINITE);
  }
  if (b.exponent > a.exponent || (b.exponent == a.exponent && b.digits > a.digits)) {
    const NAME(number) larger = b;
    b = a, a = larger;
  }
  if (a.kind == ZERO && b.kind == FINITE) return NAME(pack)(b.sign, b.exponent, b.digits);
  const BITS lesser = NAME(shifted)(b.digits, a.exponent - b.exponent);
  const BITS digits = a.sign == b.sign ? a.digits + lesser : a.digits - lesser;
  return NAME(pack)(digits ? a.sign : a.sign & b.sign, a.exponent, digits);
}

INLINE REAL NAME(multiply)(REAL x, REAL y) {
  const NAME(number) a = NAME(unpack)(x), b = NAME(unpack)(y);
  if (a.kind != FINITE || b.kind != FINITE) {
    const int kind = a.kind == FINITE || a.kind == b.kind ? b.kind : a.kind;
    const int undefined = a.kind != FINITE && b.kind != FINITE && a.kind != b.kind;
    return NAME(special)(a.sign ^ b.sign, undefined ? NOT_A_NUMBER : kind);
  }
  const int half = WIDTH / 2;
  const BITS mask = (ONE << half) - 1;
  const BITS a0 = a.digits & mask, a1 = a.digits >> half, b0 = b.digits & mask, b1 = b.digits >> half;
  const BITS low = a0 * b0, middle = a0 * b1 + a1 * b0 + (low >> half);
  const BITS digits = (a1 * b1 + (middle >> half)) | (((middle | low) & mask) != 0);
  return NAME(pack)(a.sign ^ b.sign, a.exponent + b.exponent + 2, digits);
}

INLINE REAL NAME(from_integer)(int sign, uint32_t magnitude) {
  return NAME(pack)(sign, POINT, magnitude);
}

INLINE int64_t NAME(to_integer)(REAL real) {
  const NAME(number) x = NAME(unpack)(real);
  if (x.exponent < 0 || x.exponent > 31) return 0;
  const int64_t magnitude = (int64_t)((uint64_t)x.digits << (62 - POINT) >> (62 - x.exponent));
  return x.sign ? -magnitude : magnitude;
}

#undef NAME
#undef REAL
#undef BITS
#undef FRACTION
#undef LEADING_ZEROS
