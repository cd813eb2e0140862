// The fields of SentencePiece's ModelProto that decide how text is encoded.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

struct SentencePieceModel {
  // The values are those of ModelProto::SentencePiece::Type.
  enum class Kind { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };
  struct Entry {
    std::string text;
    float score = 0;  // The piece with the highest score is merged first.
    Kind kind = Kind::kNormal;
  };

  std::vector<Entry> pieces;  // The index is the id.
  bool byte_fallback = false;
  bool add_dummy_prefix = false;
  std::string bos;
  std::string eos;
  std::string pad;
};

// Throws an InputError for a damaged file, a model other than BPE, or a normalisation that changes the text.
SentencePieceModel parse_sentencepiece_model(std::string_view bytes);

}  // namespace graft::text
