/* The types that a model's callers, and kernels of your own, see. */
#ifndef LD_TENSOR_H
#define LD_TENSOR_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
  LD_OK,
  LD_BAD_INDEX,
  LD_DIVISION_BY_ZERO,
  LD_DELEGATE_FAILED,
  LD_KERNEL_FAILED,
  LD_NO_SUCH_METHOD,
  LD_BAD_ARENA, /* there is none, or it is too small or not aligned */
  LD_DAMAGED_WEIGHTS,
  LD_WRONG_RESULT
} ld_status;

typedef enum {
  LD_BOOL,
  LD_UINT8,
  LD_INT8,
  LD_UINT16,
  LD_INT16,
  LD_INT32,
  LD_INT64,
  LD_FLOAT16,
  LD_BFLOAT16,
  LD_FLOAT32,
  LD_FLOAT64
} ld_type;

typedef struct {
  void *data;
  size_t bytes;
  ld_type type;
  int rank;
  const int32_t *shape;
  const int32_t *strides; /* in elements */
  /* An integer input or output stands for scale * (integer - zero_point). Others have scale 0. */
  float scale;
  int32_t zero_point;
} ld_tensor;

typedef struct {
  const char *name;
  const ld_tensor *inputs;
  int input_count;
  const ld_tensor *outputs;
  int output_count;
} ld_method;

#define LD_ARENA_ALIGNMENT 16

typedef enum { LD_NONE, LD_TENSOR, LD_INTEGER, LD_REAL, LD_TEXT, LD_LIST } ld_kind;

/* One argument of an op. A bool, like a dtype's code, is an integer. */
typedef struct ld_value {
  ld_kind kind;
  union {
    ld_tensor tensor;
    int64_t integer;
    double real;
    const char *text;
    struct {
      const struct ld_value *items;
      int count;
    } list;
  };
} ld_value;

/* A kernel of your own gets the op's arguments in the order of its schema, outputs included. */
typedef ld_status ld_custom_kernel(const ld_value *arguments, int count);

/* A model that is built to be profiled calls this function of yours after each of its ops. */
void ld_step_done(uint32_t step);

#define LD_TRY(call)                      \
  do {                                    \
    const ld_status status_ = (call);     \
    if (status_ != LD_OK) return status_; \
  } while (0)

#endif
