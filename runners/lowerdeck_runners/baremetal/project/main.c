/* Serves `lowerdeck run`: reads a method's number and its inputs, and answers with its outputs.
 * Every message to the host starts with a 32-bit tag. Tags above 0 are the board's own. */
#include "board.h"
#include "model.h"

enum { FINISHED = 0 };
#define RESTART UINT32_MAX /* in place of a method's number */

int main(void) {
  model_init();
  for (uint32_t number; board_read(&number, sizeof number);) {
    if (number == RESTART) {
      model_init();
      continue;
    }
    if (number >= MODEL_METHOD_COUNT) return 1;
    const model_method *method = &model_methods[number];
    for (int i = 0; i < method->input_count; i++) {
      if (!board_read(method->inputs[i].data, method->inputs[i].bytes)) return 1;
    }
    const uint64_t start = board_instructions();
    const ld_status status = model_run((int)number);
    const struct {
      uint32_t tag, status;
      uint64_t instructions;
    } answer = {FINISHED, status, board_instructions() - start};
    board_write(&answer, sizeof answer);
    for (int i = 0; status == LD_OK && i < method->output_count; i++) {
      board_write(method->outputs[i].data, method->outputs[i].bytes);
    }
  }
  return 0;
}
