#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "base/error.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/node.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

void refuse_other_models(const Node& model) {
  // Old files give no type.
  if (model["type"].string("BPE") != "BPE") model.refuse_type("BPE");
  if (model["merges"].is_null()) model.fail("has no merges, and only BPE is supported");
  const auto refuse = [&](std::string_view key) { model[key].fail("is not supported; use a tokenizer without it"); };
  if (!model["dropout"].is_null() && model["dropout"].number() != 0) refuse("dropout");
  for (const std::string_view affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].string("").empty()) refuse(affix);
  }
}

void emit(int32_t id, Span span, Encoding& encoding) {
  encoding.ids.push_back(id);
  encoding.spans.push_back(span);
}

}  // namespace

Bpe::Bpe(const Node& model, bool byte_level) : byte_level_(byte_level) {
  refuse_other_models(model);
  read_vocabulary(model["vocab"]);
  ignore_merges_ = model["ignore_merges"].flag(false);
  fuse_unknown_ = model["fuse_unk"].flag(false);
  const bool byte_fallback = model["byte_fallback"].flag(false);
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = by_text().find(std::string(1, static_cast<char>(byte)));
    fallback_ids_[byte] = byte_fallback ? vocabulary_.find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
  }
  if (byte_fallback && byte_level_ && std::ranges::count(byte_ids_, kNoToken) > 0 && fallback_ids_['A'] != kNoToken) {
    model["byte_fallback"].fail("is not supported with ByteLevel; use a tokenizer with only one of the two");
  }
  // If every byte has a token, the unknown token is never used, so it may be missing. Some files name one that they
  // lack.
  const auto is_complete = [](const auto& ids) { return std::ranges::count(ids, kNoToken) == 0; };
  if (const Node name = model["unk_token"]; !name.is_null()) {
    unknown_ = vocabulary_.find(name.string());
    if (unknown_ == kNoToken && !is_complete(byte_ids_) && !is_complete(fallback_ids_)) {
      name.fail(fmt::format("'{}' is not in the vocabulary", name.string()));
    }
  }
  joins_space_.fill(byte_level_ || vocabulary_.find(kSpaceMark) == kNoToken);
  read_merges(model["merges"]);
  reachable_ = std::vector<std::atomic<Reachable>>(vocabulary_.end_id());
}

void Bpe::read_vocabulary(const Node& vocab) {
  vocabulary_ = TokenTable(vocab.size());
  if (byte_level_) by_bytes_ = TokenTable(vocab.size());
  vocab.for_each_token([&](std::string_view token, int32_t id) {
    vocabulary_.add(token, id);
    if (!byte_level_) return;
    if (const auto bytes = spelled_bytes(token)) by_bytes_.add(*bytes, id);
  });
}

void Bpe::read_merges(const Node& merges) {
  merges_ = Merges(merges.size());
  const auto id_of = [&](std::string_view token) {
    const int32_t id = vocabulary_.find(token);
    if (id == kNoToken) merges.fail(fmt::format("'{}' is not in the vocabulary", token));
    return id;
  };
  std::string merged;
  merges.for_each_merge([&](std::string_view left, std::string_view right) {
    merges_.add(id_of(left), id_of(right), id_of(merged.assign(left).append(right)));
    if (right.starts_with(kSpaceMark)) note_space_merge(left);
  });
}

void Bpe::note_space_merge(std::string_view left) {
  // The text of a byte-fallback or unknown token doesn't show which byte it ends in, so any byte may then join a space.
  const bool opaque = left.empty() || left.find("<0x") != std::string_view::npos ||
                      (unknown_ != kNoToken && left.ends_with(vocabulary_.text(unknown_)));
  if (opaque) return joins_space_.fill(true);
  joins_space_[static_cast<uint8_t>(left.back())] = true;
}

void Bpe::encode(const std::vector<Piece>& words, Encoding& encoding) const {
  std::vector<Symbol> symbols;
  for (const Piece& word : words) {
    if (const int32_t id = ignore_merges_ ? by_text().find(word.text()) : kNoToken; id != kNoToken) {
      emit(id, word.origin(0, word.size()), encoding);
      continue;
    }
    for (size_t begin = 0; begin < word.size();) {
      const size_t end = byte_level_ ? word.size() : next_unmergeable_boundary(word.text(), begin);
      encode_part(word.slice(begin, end), symbols, encoding);
      begin = end;
    }
  }
}

// SentencePiece-style tokenizers make the whole text one word. Splitting it before a "▁" that no merge can cross gives
// the same tokens, much faster. Returns the next such position after `begin`, or the end of the word.
size_t Bpe::next_unmergeable_boundary(std::string_view word, size_t begin) const {
  size_t end = word.find(kSpaceMark, begin + 1);
  while (end < word.size() && joins_space_[static_cast<uint8_t>(word[end - 1])]) end = word.find(kSpaceMark, end + 1);
  return std::min(end, word.size());
}

void Bpe::encode_part(const Piece& part, std::vector<Symbol>& symbols, Encoding& encoding) const {
  const std::string_view text = part.text();
  const int32_t whole = text.size() == 1 ? byte_ids_[static_cast<uint8_t>(text[0])] : by_text().find(text);
  const Reachable known = whole == kNoToken ? Reachable::kNo : reachable_[whole].load(std::memory_order_relaxed);
  if (known == Reachable::kYes) return emit(whole, part.origin(0, text.size()), encoding);

  initial_symbols(text, symbols);
  merges_.apply(symbols);
  for (const Symbol& symbol : symbols) emit(symbol.id, part.origin(symbol.begin, symbol.end), encoding);
  if (known == Reachable::kUnknown) {
    const bool reached = symbols.size() == 1 && symbols[0].id == whole;
    reachable_[whole].store(reached ? Reachable::kYes : Reachable::kNo, std::memory_order_relaxed);
  }
}

void Bpe::initial_symbols(std::string_view text, std::vector<Symbol>& symbols) const {
  if (text.size() >= std::numeric_limits<uint32_t>::max()) throw InputError("a word is over 4 GiB; split the text");
  symbols.clear();
  // As in `tokenizers`, a pending unknown token is emitted only before the next known symbol, so after any fallback
  // bytes.
  std::optional<Symbol> unknown;
  const auto flush_unknown = [&] {
    if (unknown) symbols.push_back(*unknown);
    unknown.reset();
  };
  for (uint32_t at = 0, end = 0; at < text.size(); at = end) {
    end = at + (byte_level_ ? 1 : char_size(text[at]));
    const std::string_view unit = text.substr(at, end - at);
    const int32_t id = unit.size() == 1 ? byte_ids_[static_cast<uint8_t>(unit[0])] : vocabulary_.find(unit);
    if (id != kNoToken) {
      flush_unknown();
      symbols.push_back({id, at, end});
    } else if (!add_fallback_bytes(unit, at, symbols) && unknown_ != kNoToken) {
      if (!fuse_unknown_) flush_unknown();
      unknown = {unknown_, unknown ? unknown->begin : at, end};
    }
  }
  flush_unknown();
}

bool Bpe::add_fallback_bytes(std::string_view character, uint32_t at, std::vector<Symbol>& symbols) const {
  const auto id_of = [&](char byte) { return fallback_ids_[static_cast<uint8_t>(byte)]; };
  if (std::ranges::count(character, kNoToken, id_of) > 0) return false;
  for (const char byte : character) {
    symbols.push_back({id_of(byte), at, at + 1});
    ++at;
  }
  return true;
}

}  // namespace graft::text
