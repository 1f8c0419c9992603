/* The inner loops for Helium. They are assembly, so that their registers and their loops do not
 * depend on the compiler or on its -O. */
#include "windows_parts.h"

#define FOUR_DOTS(x)                                           \
  "vldrb.8 q4, [%[w]], #16\n vmladava.s8 r0, " x ", q4\n"      \
  "vldrb.8 q4, [%[w]], #16\n vmladava.s8 r2, " x ", q4\n"      \
  "vldrb.8 q4, [%[w]], #16\n vmladava.s8 r4, " x ", q4\n"      \
  "vldrb.8 q4, [%[w]], #16\n vmladava.s8 r6, " x ", q4\n"
#define BIASES "ldm %[w]!, {r0, r2, r4, r6}\n"
#define SUMS "vmov q4[2], q4[0], r0, r4\n vmov q4[3], q4[1], r2, r6\n vldrw.32 q5, [%[w]], #32\n"
#define SCALE_RECTIFIED \
  "vqrdmulh.s32 q4, q4, q5\n vldrw.32 q5, [%[w], #-16]\n vrshl.s32 q4, q4, q5\n"
/* As ld_scaled, with zeros in q3. */
#define SCALE_ANY                                                               \
  "vldrw.32 q1, [%[w], #-16]\n vmax.s32 q2, q1, q3\n vsub.i32 q1, q1, q2\n"     \
  "vqshl.s32 q4, q4, q2\n vqrdmulh.s32 q4, q4, q5\n vand q2, q4, q1\n"          \
  "vshr.s32 q2, q2, #31\n vqadd.s32 q4, q4, q2\n vrshl.s32 q4, q4, q1\n"
#define STORE                                                                   \
  "vqadd.s32 q4, q4, %[zero_point]\n vmax.s32 q4, q4, %q[low]\n"                \
  "vmin.s32 q4, q4, %q[high]\n vstrb.32 q4, [%[out]], #4\n"
/* The last load of a window stops at its end. */
#define LAST(q, address) "vpst\n vldrbt.8 " q ", " address "\n"

/* So few registers are left that the compiler cannot always choose them itself. */
#define EACH_WINDOW(text)                                                                     \
  for (int32_t left = p->count; left; left--, x += p->x_step, out += p->out_step) {           \
    register int8_t *next __asm__("r1") = out;                                                \
    register const int32_t *w __asm__("r3") = p->packed;                                      \
    register const int8_t *window __asm__("r5") = x;                                          \
    register int32_t blocks __asm__("r8") = p->blocks;                                        \
    register int32_t depth __asm__("r10") = p->depth - 1;                                     \
    register int32_t zero __asm__("r11") = zero_point;                                        \
    __asm__ volatile("and r12, %[depth], #15\n add r12, #1\n vctp.8 r12\n" text               \
                     : [w] "+r"(w), [out] "+r"(next), [blocks] "+r"(blocks), [depth] "+r"(depth) \
                     : [x] "r"(window), [zero_point] "r"(zero), [low] "w"(low), [high] "w"(high) \
                     : "r0", "r2", "r4", "r6", "r12", "lr", "q0", "q1", "q2", "q3", "q4", "q5", \
                       "cc", "memory");                                                       \
  }

/* A window of up to 64 values stays in registers. */
#define HELD(loads, dots) \
  EACH_WINDOW(loads "dls lr, %[blocks]\n 1:" BIASES dots SUMS SCALE_RECTIFIED STORE "le lr, 1b")

#define STREAMED(scale)                                                       \
  EACH_WINDOW("vmov.i32 q3, #0\n lsr %[depth], #4\n"                          \
              "1:" BIASES "mov r12, %[x]\n wls lr, %[depth], 3f\n"            \
              "2: vldrb.8 q0, [r12], #16\n" FOUR_DOTS("q0") "le lr, 2b\n"     \
              "3:" LAST("q0", "[r12]") FOUR_DOTS("q0") SUMS scale STORE       \
              "subs %[blocks], #1\n bne 1b")

#define LOAD_1 "vldrb.8 q0, [%[x]]\n"
#define LOAD_2 LOAD_1 "vldrb.8 q1, [%[x], #16]\n"
#define LOAD_3 LOAD_2 "vldrb.8 q2, [%[x], #32]\n"
#define DOTS_2 FOUR_DOTS("q0") FOUR_DOTS("q1")

__attribute__((noinline)) static void multiply(const ld_int8_layer *l, const products *p,
                                               int8_t *out, const int8_t *x) {
  const int32_t whole = (p->depth - 1) >> 4;
  const int32_t zero_point = l->result.zero_point;
  const int32x4_t low = vdupq_n_s32(l->result.low), high = vdupq_n_s32(l->result.high);
  if (!l->is_rectified) {
    STREAMED(SCALE_ANY)
  } else if (whole > 3) {
    STREAMED(SCALE_RECTIFIED)
  } else if (whole == 3) {
    HELD(LOAD_3 LAST("q3", "[%[x], #48]"), DOTS_2 FOUR_DOTS("q2") FOUR_DOTS("q3"))
  } else if (whole == 2) {
    HELD(LOAD_2 LAST("q2", "[%[x], #32]"), DOTS_2 FOUR_DOTS("q2"))
  } else if (whole == 1) {
    HELD(LOAD_1 LAST("q1", "[%[x], #16]"), DOTS_2)
  } else {
    HELD(LAST("q0", "[%[x]]"), FOUR_DOTS("q0"))
  }
}

/* The even channels' sums are in q4 and the odd ones' in q5. The factors follow `packed`. */
#define SCALE_HALF_RECTIFIED(q, multipliers, shifts)                                    \
  "vldrw.32 q0, [%[packed], #" multipliers "]\n vqrdmulh.s32 " q ", " q ", q0\n"        \
  "vldrw.32 q1, [%[packed], #" shifts "]\n vrshl.s32 " q ", " q ", q1\n"
#define SCALE_HALF_ANY(q, multipliers, shifts)                                          \
  "vldrw.32 q1, [%[packed], #" shifts "]\n vmov.i32 q2, #0\n vmax.s32 q2, q1, q2\n"     \
  "vsub.i32 q1, q1, q2\n vqshl.s32 " q ", " q ", q2\n"                                  \
  "vldrw.32 q0, [%[packed], #" multipliers "]\n vqrdmulh.s32 " q ", " q ", q0\n"        \
  "vand q2, " q ", q1\n vshr.s32 q2, q2, #31\n vqadd.s32 " q ", " q ", q2\n"            \
  "vrshl.s32 " q ", " q ", q1\n"

/* r0 walks the input and r1 the weights, r5 counts rows, and `n` points to the numbers below. */
#define DEPTHWISE(scale)                                                                 \
  __asm__ volatile(                                                                      \
      "1: vldrw.32 q4, [%[packed]]\n vldrw.32 q5, [%[packed], #16]\n"                    \
      "ldrd r1, r5, [%[n]]\n add r1, %[packed]\n mov r0, %[x]\n"                         \
      "2: dls lr, %[columns]\n"                                                          \
      "3: vldrb.s16 q0, [r0]\n add r0, %[across]\n vsub.i16 q0, q0, %[zero_point]\n"     \
      "vldrb.s16 q1, [r1], #8\n vmullb.s16 q2, q0, q1\n vadd.i32 q4, q4, q2\n"           \
      "vmullt.s16 q2, q0, q1\n vadd.i32 q5, q5, q2\n le lr, 3b\n"                        \
      "ldrd r12, lr, [%[n], #8]\n add r0, r12\n add r1, lr\n subs r5, #1\n bne 2b\n"     \
      "ldrd r0, r1, [%[n], #16]\n add %[packed], r0\n"                                   \
      scale("q4", "-64", "-32") scale("q5", "-48", "-16")                                \
      "vqmovnb.s32 q0, q4\n vqmovnt.s32 q0, q5\n ldrd r0, r5, [%[n], #24]\n"             \
      "vqadd.s16 q0, q0, r1\n vdup.16 q1, r0\n vmax.s16 q0, q0, q1\n"                    \
      "vdup.16 q1, r5\n vmin.s16 q0, q0, q1\n vstrb.16 q0, [%[out]], #8\n"               \
      "add %[x], #8\n ldr r0, [%[n], #32]\n cmp %[out], r0\n bne 1b"                     \
      : [packed] "+r"(block), [out] "+r"(next), [x] "+r"(window)                         \
      : [n] "r"(n), [columns] "r"(columns), [across] "r"(across), [zero_point] "r"(zero) \
      : "r0", "r1", "r5", "r12", "lr", "q0", "q1", "q2", "q4", "q5", "cc", "memory")

/* Eight channels at a time: products of the even ones and of the odd ones widen separately. */
LD_INLINE void depthwise_blocks(const ld_int8_layer *l, const patch *p, int32_t blocks, int8_t *out,
                                const int8_t *x, const int32_t *packed) {
  if (!blocks) return;
  const int32_t numbers[] = {
      32 + 8 * p->first_tap, p->rows,
      p->down - p->columns * p->across, 8 * (l->columns.taps - p->columns), /* after each row */
      4 * depthwise_words(l), l->result.zero_point,
      l->result.low, l->result.high,
      (int32_t)(uintptr_t)(out + 8 * blocks),
  };
  const int32_t is_rectified = l->is_rectified;
  register const int32_t *block __asm__("r2") = packed;
  register int8_t *next __asm__("r3") = out;
  register const int8_t *window __asm__("r4") = x;
  register const int32_t *n __asm__("r6") = numbers;
  register int32_t columns __asm__("r8") = p->columns;
  register int32_t across __asm__("r10") = p->across;
  register int32_t zero __asm__("r11") = l->input_zero_point;
  if (is_rectified) {
    DEPTHWISE(SCALE_HALF_RECTIFIED);
  } else {
    DEPTHWISE(SCALE_HALF_ANY);
  }
}
