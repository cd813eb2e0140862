// Field numbers and defaults are those of SentencePiece's sentencepiece_model.proto.
#include "text/tokenizer/files/sentencepiece_model.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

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

// A message in Protocol Buffers' wire format.
class Message {
 public:
  enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
  struct Field {
    uint64_t number = 0;
    WireType type = kVarint;
    uint64_t value = 0;
    std::string_view bytes;
  };

  explicit Message(std::string_view rest) {
    while (!rest.empty()) fields_.push_back(take_field(rest));
  }

  const std::vector<Field>& fields() const { return fields_; }

  // The last of its number counts.
  const Field* find(uint64_t number, WireType type) const {
    const auto field = std::ranges::find(fields_.rbegin(), fields_.rend(), number, &Field::number);
    if (field == fields_.rend()) return nullptr;
    if (field->type != type) damaged("a field has the wrong type");
    return &*field;
  }
  uint64_t value(uint64_t number, uint64_t otherwise, WireType type = kVarint) const {
    const Field* field = find(number, type);
    return field != nullptr ? field->value : otherwise;
  }
  bool flag(uint64_t number, bool otherwise) const { return value(number, otherwise ? 1 : 0) != 0; }
  std::string_view bytes(uint64_t number, std::string_view otherwise = {}) const {
    const Field* field = find(number, kBytes);
    return field != nullptr ? field->bytes : otherwise;
  }

 private:
  static std::string_view take(std::string_view& rest, uint64_t size) {
    if (size > rest.size()) damaged("it ends inside a field");
    const std::string_view taken = rest.substr(0, size);
    rest.remove_prefix(size);
    return taken;
  }

  static uint64_t take_varint(std::string_view& rest) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(rest, 1)[0]);
      value |= static_cast<uint64_t>(byte & 0x7F) << shift;
      if (byte < 0x80) return value;
    }
    damaged("a number is too long");
  }

  static uint64_t take_fixed(std::string_view& rest, int size) {
    uint64_t value = 0;
    for (int at = 0; at < size; ++at) value |= uint64_t{static_cast<uint8_t>(take(rest, 1)[0])} << 8 * at;
    return value;
  }

  static Field take_field(std::string_view& rest) {
    const uint64_t key = take_varint(rest);
    const uint64_t number = key >> 3;
    const auto type = static_cast<WireType>(key & 7);
    if (type == kVarint) return {number, type, take_varint(rest)};
    if (type == kFixed32 || type == kFixed64) return {number, type, take_fixed(rest, type == kFixed32 ? 4 : 8)};
    if (type != kBytes) damaged("a field has no known type");
    return {number, type, 0, take(rest, take_varint(rest))};
  }

  std::vector<Field> fields_;
};

SentencePieceModel::Entry read_piece(const Message& piece, size_t id) {
  enum : uint8_t { kText = 1, kScore = 2, kKind = 3 };
  const std::string_view text = piece.bytes(kText);
  const auto score = std::bit_cast<float>(static_cast<uint32_t>(piece.value(kScore, 0, Message::kFixed32)));
  const uint64_t kind = piece.value(kKind, 1);
  if (text.empty() || valid_utf8_size(text) < text.size() || std::isnan(score) || kind < 1 || kind > 6) {
    damaged(fmt::format("piece {} is malformed", id));
  }
  if (text.size() > kMaxRankedBytes) throw InputError("piece {} is past the limit of {} bytes", id, kMaxRankedBytes);
  return {std::string(text), score, static_cast<Kind>(kind)};
}

void read_trainer(const Message& trainer, SentencePieceModel& model) {
  enum : uint8_t { kModelType = 3, kSpaceAsSuffix = 24, kByteFallback = 35, kBos = 46, kEos = 47, kPad = 48 };
  constexpr auto kModelTypes = std::to_array<std::string_view>({"Unigram", "BPE", "word", "char"});
  const uint64_t type = trainer.value(kModelType, 1) - 1;
  if (type >= kModelTypes.size()) damaged("the model type is unknown");
  if (kModelTypes[type] != "BPE") refuse(fmt::format("the model type {}", kModelTypes[type]));
  if (trainer.flag(kSpaceAsSuffix, false)) refuse("treat_whitespace_as_suffix");
  model.byte_fallback = trainer.flag(kByteFallback, false);
  model.bos = trainer.bytes(kBos, model.bos);
  model.eos = trainer.bytes(kEos, model.eos);
  model.pad = trainer.bytes(kPad, model.pad);
}

void read_normalizers(const Message& normalizer, const Message& denormalizer, SentencePieceModel& model) {
  enum : uint8_t { kName = 1, kRules = 2, kDummyPrefix = 3, kRemoveSpaces = 4, kEscapeSpaces = 5 };
  if (!normalizer.bytes(kRules).empty()) refuse(fmt::format("the normalisation rule {:?}", normalizer.bytes(kName)));
  if (!denormalizer.bytes(kRules).empty()) refuse("denormalization_rule_tsv");
  if (normalizer.flag(kRemoveSpaces, true)) refuse("remove_extra_whitespaces");
  if (!normalizer.flag(kEscapeSpaces, true)) refuse("escape_whitespaces = false");
  model.add_dummy_prefix = normalizer.flag(kDummyPrefix, true);
}

}  // namespace

SentencePieceModel parse_sentencepiece_model(std::string_view bytes) {
  enum : uint8_t { kPiece = 1, kTrainer = 2, kNormalizer = 3, kDenormalizer = 5 };
  const Message file(bytes);
  // They are written after the pieces, so a file that was cut between two fields lacks them.
  if (file.find(kTrainer, Message::kBytes) == nullptr || file.find(kNormalizer, Message::kBytes) == nullptr) {
    damaged("its settings are missing");
  }
  SentencePieceModel model;
  read_trainer(Message(file.bytes(kTrainer)), model);
  read_normalizers(Message(file.bytes(kNormalizer)), Message(file.bytes(kDenormalizer)), model);
  for (const Message::Field& field : file.fields()) {
    if (field.number == kPiece) model.pieces.push_back(read_piece(Message(field.bytes), model.pieces.size()));
  }
  const auto count = [&](Kind kind) {
    return std::ranges::count(model.pieces, kind, &SentencePieceModel::Entry::kind);
  };
  if (count(Kind::kUnknown) != 1) damaged("it needs one unknown piece");
  if (count(Kind::kByte) != (model.byte_fallback ? 256 : 0)) damaged("its byte pieces don't agree with byte_fallback");
  return model;
}

}  // namespace graft::text
