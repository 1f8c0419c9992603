/* The NPU is started as secure, so these are the memories' secure addresses. QEMU has 4 MiB of
 * SRAM, where Arm's own linker script has 2. memory.ld says which are WEIGHTS and ARENA. */
MEMORY {
  ITCM (rx) : ORIGIN = 0x10000000, LENGTH = 512K
  DTCM (rw) : ORIGIN = 0x30000000, LENGTH = 512K
  ISRAM (rw) : ORIGIN = 0x31000000, LENGTH = 2M
  QSPI (r) : ORIGIN = 0x38000000, LENGTH = 8M
  DDR (rw) : ORIGIN = 0x70000000, LENGTH = 256M
}
INCLUDE memory.ld
ENTRY(reset)

SECTIONS {
  .weights : ALIGN(16) { *(.rodata.model_data_*) } > WEIGHTS
  .arena (NOLOAD) : ALIGN(16) { *(.bss.model_arena*) } > ARENA
  .text : { KEEP(*(.vectors)) *(.text* .rodata*) } > ITCM
  .ARM.exidx : { *(.ARM.exidx*) } > ITCM
  .stack (NOLOAD) : ALIGN(8) {
    __stack_limit = .;
    . += 4K;
    __stack_top = .;
  } > DTCM
  .data : ALIGN(4) { __data_start = .; *(.data*) __data_end = .; } > DTCM AT > ITCM
  __data_load = LOADADDR(.data);
  .bss (NOLOAD) : { __bss_start = .; *(.bss* COMMON) __bss_end = .; } > DTCM
  /* Only Arm's own driver allocates. */
  PROVIDE(end = ALIGN(__bss_end, 8));
}
