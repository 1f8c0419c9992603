INCLUDE memory.ld
ENTRY(reset)

SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text* .rodata*) } > CODE
  .ARM.exidx : { *(.ARM.exidx*) } > CODE
  .stack (NOLOAD) : ALIGN(8) {
    __stack_limit = .;
    . += 4K;
    __stack_top = .;
  } > RAM
  .data : ALIGN(4) { __data_start = .; *(.data*) __data_end = .; } > RAM AT > CODE
  __data_load = LOADADDR(.data);
  .arena (NOLOAD) : ALIGN(16) { *(.bss.model_arena*) } > RAM
  .bss (NOLOAD) : { __bss_start = .; *(.bss* COMMON) __bss_end = .; } > RAM
}
