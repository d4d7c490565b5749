// Calls into llama.cpp that can throw. A C++ exception that reaches Rust aborts the process.

#include "llama.h"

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
