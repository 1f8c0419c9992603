/* The MPS3 board with Corstone-300 (AN547), as startup.c needs to know it. */
#define COUNTER_ADDRESS 0x59302018
#define COUNTER_MHZ 20
#define NPU_IRQ 56
