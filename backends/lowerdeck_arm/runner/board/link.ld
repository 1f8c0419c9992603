/* memory.ld says which memories are WEIGHTS and ARENA for this program. */
MEMORY {
  ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
  ISRAM (rw) : ORIGIN = 0x21000000, LENGTH = 4M
  QSPI (r) : ORIGIN = 0x28000000, LENGTH = 8M
  DDR (rw) : ORIGIN = 0x60000000, LENGTH = 256M
}
INCLUDE memory.ld
ENTRY(reset)

SECTIONS {
  .weights : ALIGN(16) { *(.rodata.model_data_*) } > WEIGHTS
  .arena (NOLOAD) : ALIGN(16) { *(.bss.model_arena_* .bss.model_scratch) } > ARENA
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
