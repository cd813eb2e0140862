// The fields of SentencePiece's ModelProto that decide how text is encoded.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

struct SentencePieceModel {
  enum class Kind { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };
  struct Entry {
    std::string text;
    float score = 0;  // The highest merges first.
    Kind kind = Kind::kNormal;
  };

  std::vector<Entry> pieces;  // By id.
  bool byte_fallback = false;
  bool add_dummy_prefix = true;
  std::string bos = "<s>";
  std::string eos = "</s>";
  std::string pad = "<pad>";
};

// A damaged file, a model other than BPE and a normalisation that changes the text are InputErrors.
SentencePieceModel parse_sentencepiece_model(std::string_view bytes);

}  // namespace graft::text
