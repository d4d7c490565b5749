// Calls into llama.cpp that need C++. An exception that reaches Rust aborts the process.

#include "llama.h"

#include <string>
#include <vector>

// Throws when a SentencePiece vocabulary has no token for a byte, and when std::regex gives up.
extern "C" int32_t tokenloom_tokenize(const llama_vocab * vocab, const char * text, int32_t length,
                                      llama_token * tokens, int32_t size, bool add_special,
                                      bool parse_special) noexcept {
    try {
        return llama_tokenize(vocab, text, length, tokens, size, add_special, parse_special);
    } catch (...) {
        return INT32_MIN;
    }
}

// Of llama-model.h. The C interface has no way to a model's weights.
const std::vector<std::pair<std::string, ggml_tensor *>> & llama_internal_get_tensor_map(const llama_model *);

extern "C" const ggml_tensor * tokenloom_tensor(const llama_model * model, const char * name) noexcept {
    for (const auto & [key, tensor] : llama_internal_get_tensor_map(model)) {
        if (key == name) {
            return tensor;
        }
    }
    return nullptr;
}

extern "C" const ggml_tensor * tokenloom_tensor_at(const llama_model * model, size_t index) noexcept {
    const auto & tensors = llama_internal_get_tensor_map(model);
    return index < tensors.size() ? tensors[index].second : nullptr;
}
