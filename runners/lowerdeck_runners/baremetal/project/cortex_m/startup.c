/* Arm's MPS boards: reset, faults, semihosting and a counter. chip.h says what differs. */
#include <string.h>

#include "board.h"
#include "chip.h"
#include "startup.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define FAULT_STATUS REGISTER(0xE000ED28)
#define FPGA_COUNTER REGISTER(COUNTER_ADDRESS)

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT_EXTENDED = 0x20 };
enum { APPLICATION_EXIT = 0x20026, FAULT_EXIT = 3 };

extern char __data_load[], __data_start[], __data_end[], __bss_start[], __bss_end[];
extern char __stack_limit[], __stack_top[];
int main(void);
static uint32_t streams[3];

static uint32_t semihost(uint32_t operation, uintptr_t a, uintptr_t b, uintptr_t c) {
  const uintptr_t block[] = {a, b, c};
  register uint32_t result __asm__("r0") = operation;
  register const uintptr_t *arguments __asm__("r1") = block;
  __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(arguments) : "memory");
  return result;
}

/* Both calls answer with the number of bytes that they did not move. */
size_t board_move(board_stream stream, uintptr_t data, size_t bytes) {
  const size_t left =
      semihost(stream == BOARD_INPUT ? SYS_READ : SYS_WRITE, streams[stream], data, bytes);
  return left < bytes ? bytes - left : 0;
}

/* QEMU is told to take 32 ns for each instruction. */
uint64_t board_instructions(void) {
  static uint64_t ticks;
  ticks += (uint32_t)(FPGA_COUNTER - (uint32_t)ticks);
  return ticks * 1000 / (32 * COUNTER_MHZ);
}

_Noreturn void board_exit(int status) {
  for (;;) semihost(SYS_EXIT_EXTENDED, APPLICATION_EXIT, (uintptr_t)status, 0);
}

static void tell(const char *label, uint32_t value) {
  char digits[8];
  for (int at = 7; at >= 0; at--, value >>= 4) digits[at] = "0123456789abcdef"[value & 15];
  board_log(label, strlen(label));
  board_log(digits, sizeof digits);
}

__attribute__((used)) static void report_fault(uint32_t address) {
  tell("a processor fault at 0x", address);
#if __ARM_ARCH >= 7
  tell(", CFSR 0x", FAULT_STATUS);
#endif
  board_exit(FAULT_EXIT);
}

/* The stack may be what has overflowed, so it starts afresh. */
__attribute__((naked)) static void fault(void) {
  __asm__("ldr r0, [sp, #24]; ldr r1, =__stack_top; mov sp, r1; bl report_fault");
}

__attribute__((weak)) int npu_start(void) { return 0; }
__attribute__((weak)) void npu_interrupt(void) { board_exit(FAULT_EXIT); }

/* Apart from reset, so that the compiler uses no vector register before the unit is on. */
__attribute__((noinline)) static void start(void) {
  memcpy(__data_start, __data_load, (size_t)(__data_end - __data_start));
  memset(__bss_start, 0, (size_t)(__bss_end - __bss_start));
  /* The modes "r", "w" and "a" of this name are the host's three standard streams. */
  for (int stream = BOARD_INPUT; stream <= BOARD_ERRORS; stream++) {
    streams[stream] = semihost(SYS_OPEN, (uintptr_t)":tt", 4 * (uintptr_t)stream, 3);
  }
  board_exit(npu_start() ? 1 : main());
}

void reset(void) {
#ifdef __ARM_FP
  COPROCESSOR_ACCESS |= 0xFu << 20;
  __asm__ volatile("dsb; isb" ::: "memory");
#endif
#if __ARM_ARCH >= 8
  __asm__ volatile("msr msplim, %0" : : "r"(__stack_limit));
#endif
  start();
}

__attribute__((used, section(".vectors"))) static void (*const vectors[])(void) = {
    (void (*)(void))__stack_top, reset, fault, fault, fault, fault, fault, fault,
#ifdef NPU_IRQ
    [16 + NPU_IRQ] = npu_interrupt,
#endif
};
