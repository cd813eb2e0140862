// Tokenises texts as Megatron's preprocess_data.py does.
#pragma once

#include <functional>

#include "data/corpus/files.h"
#include "data/corpus/texts.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::data {

struct CorpusEncoding {
  text::Tokenizer tokenizer;
  std::optional<int32_t> eod;  // The end-of-document token, which follows each document that isn't empty.
  int threads = 1;
};

// The memory used doesn't grow with the size of a document, and the result doesn't depend on the number of threads.
// `keep_going` is called a few times for each megabyte. If it returns false, so does this function.
bool encode_corpus(TextReader& reader, const CorpusEncoding& encoding, CorpusWriter& writer,
                   const std::function<bool()>& keep_going);

}  // namespace graft::data
