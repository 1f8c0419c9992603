/* QEMU's Xtensa simulator: reset, faults, simulator calls and a counter. Its loader clears .bss. */
#include <string.h>

#include "board.h"
#include "stream.h"

enum { SYS_EXIT = 1, SYS_READ = 3, SYS_WRITE = 4, FAULT_EXIT = 3 };

int main(void);

static int simulator(int call, int first, uintptr_t data, size_t bytes) {
  register int a2 __asm__("a2") = call;
  register int a3 __asm__("a3") = first;
  register uintptr_t a4 __asm__("a4") = data;
  register size_t a5 __asm__("a5") = bytes;
  __asm__ volatile("simcall" : "+r"(a2), "+r"(a3) : "r"(a4), "r"(a5) : "memory");
  return a2;
}

size_t board_move(board_stream stream, uintptr_t data, size_t bytes) {
  const int moved = simulator(stream == BOARD_INPUT ? SYS_READ : SYS_WRITE, stream, data, bytes);
  return moved > 0 ? (size_t)moved : 0;
}

/* At QEMU's 1 ns for each instruction, the 40 MHz counter ticks once in 25 of them. */
uint64_t board_instructions(void) {
  static uint64_t ticks;
  uint32_t now;
  __asm__ volatile("rsr.ccount %0" : "=r"(now));
  ticks += (uint32_t)(now - (uint32_t)ticks);
  return ticks * 25;
}

void start(void) { simulator(SYS_EXIT, main(), 0, 0); }

void fault(void) {
  static const char message[] = "a processor fault";
  board_log(message, strlen(message));
  simulator(SYS_EXIT, FAULT_EXIT, 0, 0);
}

/* Every vector of the table slides down its no-ops to the same handler. */
__asm__(
    ".section .vectors, \"ax\"\n"
    "vectors: .fill 512, 2, 0xf03d\n"
    "j 1f\n"
    ".literal_position\n"
    "1: movi a1, __stack_top\n"
    "call0 fault\n"
    ".global reset\n"
    ".align 4\n"
    "reset: movi a1, __stack_top\n"
    "movi a2, vectors\n"
    "wsr.vecbase a2\n"
    "call0 start\n"
    ".text\n");
