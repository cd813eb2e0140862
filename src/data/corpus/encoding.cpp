#include "data/corpus/encoding.h"

#include <cstdlib>
#include <deque>
#include <future>

#include "base/error.h"

namespace graft::data {
namespace {

// A cut in a long document is encoded twice, with context: for the piece before it and for the piece after. If the two
// agree this far on both sides, joining them there gives the tokens of the whole text.
constexpr int64_t kSeamBytes = 256;
static_assert(kSeamBytes < TextReader::kContextBytes / 2);

using Seam = std::vector<std::pair<int64_t, int32_t>>;  // Each token's distance from the cut, and its id.

struct EncodedPiece {
  std::vector<int32_t> ids;
  Seam first_seam, last_seam;  // Empty at a document's ends.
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
    const auto note = [&](size_t cut, Seam& seam) {
      const auto distance = static_cast<int64_t>(at - cut);
      if (std::abs(distance) < kSeamBytes) seam.emplace_back(distance, id);
    };
    if (at >= piece.begin && (at < piece.end || piece.is_last())) encoded.ids.push_back(id);
    if (!piece.is_first()) note(piece.begin, encoded.first_seam);
    if (!piece.is_last()) note(piece.end, encoded.last_seam);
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
    if (piece.first_seam != seam_) {
      throw InputError(
          "{}: this tokenizer can't encode so long a text in pieces; split it into documents of under {} bytes",
          piece.place, TextReader::kPieceBytes);
    }
    seam_ = std::move(piece.last_seam);
    writer_.append(piece.ids);
    if (!piece.is_last) return;
    if (eod_ && writer_.tokens() > document_start_) writer_.append({&*eod_, 1});
    writer_.end_document();
    document_start_ = writer_.tokens();
  }

 private:
  CorpusWriter& writer_;
  std::optional<int32_t> eod_;
  Seam seam_;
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
