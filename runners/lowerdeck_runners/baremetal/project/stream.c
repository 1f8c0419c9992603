/* The stream to the host, for a board whose debugger or simulator may move only a part at a time. */
#include "stream.h"

#include "board.h"

static int transfer(board_stream stream, uintptr_t data, size_t bytes) {
  while (bytes) {
    const size_t moved = board_move(stream, data, bytes);
    if (!moved) return 0;
    data += moved;
    bytes -= moved;
  }
  return 1;
}

int board_read(void *data, size_t bytes) {
  return transfer(BOARD_INPUT, (uintptr_t)data, bytes);
}

void board_write(const void *data, size_t bytes) {
  transfer(BOARD_OUTPUT, (uintptr_t)data, bytes);
}

void board_log(const char *text, size_t bytes) {
  transfer(BOARD_ERRORS, (uintptr_t)text, bytes);
}
