/* The MPS3 board with Corstone-300 (AN547): reset, faults, semihosting and a counter. */
#include <string.h>

#include "board.h"
#include "startup.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define FAULT_STATUS REGISTER(0xE000ED28)
#define FPGA_COUNTER REGISTER(0x59302018)

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT_EXTENDED = 0x20 };
enum { APPLICATION_EXIT = 0x20026, FAULT_EXIT = 3, NPU_VECTOR = 16 + 56 };
enum { INPUT, OUTPUT, ERRORS };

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
static int transfer(uint32_t operation, int stream, uintptr_t data, size_t bytes) {
  while (bytes) {
    const size_t left = semihost(operation, streams[stream], data, bytes);
    if (left >= bytes) return 0;
    data += bytes - left;
    bytes = left;
  }
  return 1;
}

int board_read(void *data, size_t bytes) {
  return transfer(SYS_READ, INPUT, (uintptr_t)data, bytes);
}

void board_write(const void *data, size_t bytes) {
  transfer(SYS_WRITE, OUTPUT, (uintptr_t)data, bytes);
}

/* At QEMU's 32 ns for each instruction, this 20 MHz counter ticks 16 times in 25 of them. */
uint64_t board_instructions(void) {
  static uint64_t ticks;
  ticks += (uint32_t)(FPGA_COUNTER - (uint32_t)ticks);
  return ticks * 25 / 16;
}

_Noreturn void board_exit(int status) {
  for (;;) semihost(SYS_EXIT_EXTENDED, APPLICATION_EXIT, (uintptr_t)status, 0);
}

void board_log(const char *text, size_t bytes) {
  transfer(SYS_WRITE, ERRORS, (uintptr_t)text, bytes);
}

static void tell(const char *label, uint32_t value) {
  char digits[8];
  for (int at = 7; at >= 0; at--, value >>= 4) digits[at] = "0123456789abcdef"[value & 15];
  board_log(label, strlen(label));
  board_log(digits, sizeof digits);
}

__attribute__((used)) static void report_fault(uint32_t address) {
  tell("a processor fault at 0x", address);
  tell(", CFSR 0x", FAULT_STATUS);
  board_exit(FAULT_EXIT);
}

/* The stack may be what has overflowed, so it starts afresh. */
__attribute__((naked)) static void fault(void) {
  __asm__("ldr r0, [sp, #24]; ldr r1, =__stack_top; mov sp, r1; b report_fault");
}

__attribute__((weak)) int npu_start(void) { return 0; }
__attribute__((weak)) void npu_interrupt(void) { board_exit(FAULT_EXIT); }

/* Apart from reset, so that the compiler uses no vector register before the unit is on. */
__attribute__((noinline)) static void start(void) {
  memcpy(__data_start, __data_load, (size_t)(__data_end - __data_start));
  memset(__bss_start, 0, (size_t)(__bss_end - __bss_start));
  /* The modes "r", "w" and "a" of this name are the host's three standard streams. */
  for (int stream = INPUT; stream <= ERRORS; stream++) {
    streams[stream] = semihost(SYS_OPEN, (uintptr_t)":tt", 4 * (uintptr_t)stream, 3);
  }
  board_exit(npu_start() ? 1 : main());
}

void reset(void) {
  COPROCESSOR_ACCESS |= 0xFu << 20;
  __asm__ volatile("dsb; isb; msr msplim, %0" : : "r"(__stack_limit) : "memory");
  start();
}

__attribute__((used, section(".vectors"))) static void (*const vectors[])(void) = {
    (void (*)(void))__stack_top, reset, fault, fault, fault, fault, fault, fault,
    [NPU_VECTOR] = npu_interrupt,
};
