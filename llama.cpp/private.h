// The private ggml interfaces that our device implements. llama-cpp-sys-2 binds the public ones.
#include "ggml-backend-impl.h"
#include "ggml-impl.h"
