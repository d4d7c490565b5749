// The private ggml interfaces that our device implements. llama-cpp-sys-2 binds the public ones.
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

// The CPU kernels that our threads call for the small nodes between our own.
#include "ggml-cpu/binary-ops.h"
#include "ggml-cpu/ops.h"
#include "ggml-cpu/unary-ops.h"
