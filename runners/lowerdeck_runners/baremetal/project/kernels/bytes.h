/* Copies and fills for short runs. An embedded C library's own move one byte at a time. */
#ifndef LD_BYTES_H
#define LD_BYTES_H

#include <string.h>

#include "walk.h"

/* The two runs must not overlap. */
static inline void ld_copy_bytes(void *to, const void *from, int32_t count) {
#if defined(LD_HELIUM)
  __asm__ volatile(
      "wlstp.8 lr, %[count], 2f\n"
      "1: vldrb.8 q0, [%[from]], #16\n"
      "vstrb.8 q0, [%[to]], #16\n"
      "letp lr, 1b\n"
      "2:"
      : [to] "+&r"(to), [from] "+&r"(from)
      : [count] "r"(count)
      : "lr", "q0", "memory");
#elif defined(LD_DSP)
  char *next = to;
  const char *source = from;
  for (uint32_t word; count >= 4; count -= 4, next += 4, source += 4) {
    memcpy(&word, source, 4);
    __asm__("" : "+r"(word)); /* or the compiler would make this loop a call again */
    memcpy(next, &word, 4);
  }
  if (count & 2) memcpy(next, source, 2);
  if (count & 1) next[count - 1] = source[count - 1];
#else
  memcpy(to, from, (size_t)count);
#endif
}

static inline void ld_fill_bytes(void *to, int32_t value, int32_t count) {
#if defined(LD_HELIUM)
  __asm__ volatile(
      "vdup.8 q0, %[value]\n"
      "wlstp.8 lr, %[count], 2f\n"
      "1: vstrb.8 q0, [%[to]], #16\n"
      "letp lr, 1b\n"
      "2:"
      : [to] "+&r"(to)
      : [value] "r"(value), [count] "r"(count)
      : "lr", "q0", "memory");
#else
  memset(to, value, (size_t)count);
#endif
}

#endif
