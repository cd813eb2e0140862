#include "data/corpus/encoding.h"

#include <cstdlib>
#include <deque>
#include <future>

#include "base/error.h"

namespace graft::data {
namespace {

// A long document is split into pieces, and the text around each boundary is encoded twice: with the piece before it
// and with the piece after. If both give the same tokens within this distance, the joined pieces have the tokens of the
// whole text.
constexpr int64_t kOverlapBytes = 256;
static_assert(kOverlapBytes < TextReader::kContextBytes / 2);

using Overlap = std::vector<std::pair<int64_t, int32_t>>;  // Each token's offset from the boundary, and its id.

struct EncodedPiece {
  std::vector<int32_t> ids;
  Overlap first_overlap, last_overlap;  // Empty at a document's ends.
  bool is_last = false;
  std::string place;
};

using Batch = std::vector<EncodedPiece>;

EncodedPiece encode_piece(const TextPiece& piece, const text::Tokenizer& tokenizer) {
  text::Encoding encoding = tokenizer.encode(piece.text, text::Tokenizer::Specials::kAutomatic);
  EncodedPiece encoded{.is_last = piece.is_last(), .place = piece.place};
  for (size_t token = 0; token < encoding.ids.size(); ++token) {
    const int32_t id = encoding.ids[token];
    const size_t at = encoding.spans[token].begin;
    const auto note = [&](size_t boundary, Overlap& overlap) {
      const auto distance = static_cast<int64_t>(at - boundary);
      if (std::abs(distance) < kOverlapBytes) overlap.emplace_back(distance, id);
    };
    if (at >= piece.begin && (at < piece.end || piece.is_last())) encoded.ids.push_back(id);
    if (!piece.is_first()) note(piece.begin, encoded.first_overlap);
    if (!piece.is_last()) note(piece.end, encoded.last_overlap);
  }
  return encoded;
}

Batch encode_batch(const std::vector<TextPiece>& pieces, const text::Tokenizer& tokenizer) {
  Batch batch;
  for (const TextPiece& piece : pieces) {
    try {
      batch.push_back(encode_piece(piece, tokenizer));
    } catch (const InputError& error) {
      throw InputError("{}: {}", piece.place, error.what());
    }
  }
  return batch;
}

std::vector<TextPiece> read_batch(TextReader& reader) {
  std::vector<TextPiece> pieces;
  for (size_t bytes = 0; bytes < TextReader::kPieceBytes;) {
    std::optional<TextPiece> piece = reader.next();
    if (!piece) break;
    bytes += sizeof(TextPiece) + piece->text.size();
    pieces.push_back(std::move(*piece));
  }
  return pieces;
}

// Joins pieces into documents.
class Joiner {
 public:
  Joiner(CorpusWriter& writer, std::optional<int32_t> eod) : writer_(writer), eod_(eod) {}

  void add(EncodedPiece& piece) {
    if (piece.first_overlap != overlap_) {
      throw InputError(
          "{}: this tokenizer can't encode so long a text in pieces; split it into documents of under {} bytes",
          piece.place, TextReader::kPieceBytes);
    }
    overlap_ = std::move(piece.last_overlap);
    writer_.append(piece.ids);
    if (!piece.is_last) return;
    if (eod_ && writer_.tokens() > document_start_) writer_.append({&*eod_, 1});
    writer_.end_document();
    document_start_ = writer_.tokens();
  }

 private:
  CorpusWriter& writer_;
  std::optional<int32_t> eod_;
  Overlap overlap_;
  int64_t document_start_ = 0;
};

}  // namespace

bool encode_corpus(TextReader& reader, const CorpusEncoding& encoding, CorpusWriter& writer,
                   const std::function<bool()>& keep_going) {
  Joiner joiner(writer, encoding.eod);
  std::deque<std::future<Batch>> running;
  while (keep_going()) {
    std::vector<TextPiece> pieces = read_batch(reader);
    if (pieces.empty() && running.empty()) return true;
    Batch finished;
    if (pieces.empty() || std::ssize(running) == encoding.threads) {
      finished = running.front().get();
      running.pop_front();
    }
    if (!pieces.empty()) {
      running.push_back(std::async(std::launch::async, encode_batch, std::move(pieces), encoding.tokenizer));
    }
    for (EncodedPiece& piece : finished) joiner.add(piece);
  }
  return false;
}

}  // namespace graft::data
