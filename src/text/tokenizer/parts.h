// The internals of a Tokenizer, shared by the code that loads one and the code that runs it.
#pragma once

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

struct TokenizerSource;

// The stages of a tokenizer. Nothing changes them after loading.
struct TokenizerParts {
  explicit TokenizerParts(const TokenizerSource& source);

  int32_t size() const;

  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  Bpe model;
  PostProcessor post_processor;
  Decoder decoder;
  AddedVocabulary added;
  AddedTokenFinder raw_tokens;
  AddedTokenFinder normalized_tokens;
  SpecialTokens special_tokens;
};

}  // namespace graft::text
