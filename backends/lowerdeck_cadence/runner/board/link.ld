ENTRY(reset)

SECTIONS {
  . = 0x60100000;
  .text : { KEEP(*(.vectors)) *(.literal* .text*) }
  .rodata : ALIGN(16) { *(.rodata*) }
  .data : ALIGN(16) { *(.data*) }
  .bss (NOLOAD) : ALIGN(16) {
    *(.bss* COMMON)
    . = ALIGN(16) + 16K;
    __stack_top = .;
  }
}
