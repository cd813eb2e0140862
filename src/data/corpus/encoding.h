// Tokenises texts as Megatron's preprocess_data.py does.
#pragma once

#include <functional>

#include "data/corpus/files.h"
#include "data/corpus/texts.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::data {

struct CorpusEncoding {
  text::Tokenizer tokenizer;
  std::optional<int32_t> eod;  // Follows each document that has a token.
  int threads = 1;
};

// Memory and the result don't depend on the size of a document or on the threads. `keep_going` is called a few times a
// megabyte; if it says no, this returns false.
bool encode_corpus(TextReader& reader, const CorpusEncoding& encoding, CorpusWriter& writer,
                   const std::function<bool()>& keep_going);

}  // namespace graft::data
