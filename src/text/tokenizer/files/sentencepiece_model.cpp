#include "text/tokenizer/files/sentencepiece_model.h"

#include <sentencepiece_model.pb.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

using Kind = SentencePieceModel::Kind;

[[noreturn]] void damaged(std::string_view cause) {
  throw InputError("is neither a whole SentencePiece model nor tiktoken ranks ({}); download it again", cause);
}

[[noreturn]] void refuse(std::string_view setting) {
  throw InputError("{} is not supported; Graft reads SentencePiece BPE that leaves the text as it is", setting);
}

SentencePieceModel::Entry read_piece(const sentencepiece::ModelProto::SentencePiece& piece, size_t id) {
  const std::string& text = piece.piece();
  // The parser moves a type that it doesn't know to the unknown fields, and then reports the piece as normal.
  constexpr char kTypeTag = sentencepiece::ModelProto::SentencePiece::kTypeFieldNumber << 3;
  const bool has_unknown_type = piece.unknown_fields().starts_with(kTypeTag);
  if (text.empty() || valid_utf8_size(text) < text.size() || std::isnan(piece.score()) || has_unknown_type) {
    damaged(fmt::format("piece {} is malformed", id));
  }
  if (text.size() > kMaxRankedBytes) throw InputError("piece {} is past the limit of {} bytes", id, kMaxRankedBytes);
  return {text, piece.score(), static_cast<Kind>(piece.type())};
}

std::string_view name_of_model_type(sentencepiece::TrainerSpec::ModelType type) {
  if (type == sentencepiece::TrainerSpec::WORD) return "word";
  return type == sentencepiece::TrainerSpec::CHAR ? "char" : "Unigram";
}

void check_supported(const sentencepiece::ModelProto& proto) {
  const sentencepiece::TrainerSpec& trainer = proto.trainer_spec();
  if (trainer.model_type() != sentencepiece::TrainerSpec::BPE) {
    refuse(fmt::format("the model type {}", name_of_model_type(trainer.model_type())));
  }
  if (trainer.treat_whitespace_as_suffix()) refuse("treat_whitespace_as_suffix");

  const sentencepiece::NormalizerSpec& normalizer = proto.normalizer_spec();
  if (!normalizer.precompiled_charsmap().empty()) refuse(fmt::format("the normalisation rule {:?}", normalizer.name()));
  if (!proto.denormalizer_spec().precompiled_charsmap().empty()) refuse("denormalization_rule_tsv");
  if (normalizer.remove_extra_whitespaces()) refuse("remove_extra_whitespaces");
  if (!normalizer.escape_whitespaces()) refuse("escape_whitespaces = false");
}

}  // namespace

SentencePieceModel parse_sentencepiece_model(std::string_view bytes) {
  sentencepiece::ModelProto proto;
  if (!proto.ParseFromString(bytes)) damaged("it is not a valid protocol buffer");
  // The settings are written after the pieces, so a file that was truncated between two fields lacks them.
  if (!proto.has_trainer_spec() || !proto.has_normalizer_spec()) damaged("its settings are missing");
  check_supported(proto);

  const sentencepiece::TrainerSpec& trainer = proto.trainer_spec();
  SentencePieceModel model{.byte_fallback = trainer.byte_fallback(),
                           .add_dummy_prefix = proto.normalizer_spec().add_dummy_prefix(),
                           .bos = trainer.bos_piece(),
                           .eos = trainer.eos_piece(),
                           .pad = trainer.pad_piece()};
  for (const auto& piece : proto.pieces()) model.pieces.push_back(read_piece(piece, model.pieces.size()));
  const auto count = [&](Kind kind) {
    return std::ranges::count(model.pieces, kind, &SentencePieceModel::Entry::kind);
  };
  if (count(Kind::kUnknown) != 1) damaged("it needs one unknown piece");
  if (count(Kind::kByte) != (model.byte_fallback ? 256 : 0)) damaged("its byte pieces don't agree with byte_fallback");
  return model;
}

}  // namespace graft::text
