#include "data/corpus/files.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"

namespace graft::data {
namespace {

static_assert(std::endian::native == std::endian::little);

// The index holds this magic, u64 version, u8 token type, u64 n and u64 m; then i32[n] lengths, i64[n] byte offsets in
// the .bin and i64[m] first sequences of documents. A multimodal corpus adds i8[n] modes. Nothing is aligned.
constexpr std::string_view kMagic("MMIDIDX\0\0", 9);
constexpr uint64_t kVersion = 1;
constexpr size_t kVersionAt = 9, kTypeAt = 17, kSequencesAt = 18, kBoundariesAt = 26, kHeaderBytes = 34;
constexpr uint8_t kInt32 = 4, kUint16 = 8;
constexpr int64_t kWideVocabulary = 65500;  // From this vocabulary size on, Megatron stores tokens as i32.
constexpr size_t kBufferBytes = 1 << 20;

template <class T>
T load(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

template <class T>
void store(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

struct TokenType {
  uint8_t code;
  int64_t bytes;
  int64_t (*load)(const char*);
};

template <class T>
constexpr TokenType token_type(uint8_t code) {
  return {code, sizeof(T), [](const char* at) { return static_cast<int64_t>(load<T>(at)); }};
}

constexpr std::array kTokenTypes = {token_type<uint8_t>(1),      token_type<int8_t>(2),  token_type<int16_t>(3),
                                    token_type<int32_t>(kInt32), token_type<int64_t>(5), token_type<uint16_t>(kUint16)};

std::string existing(const std::string& path) {
  std::error_code failure;
  if (fs::exists(path, failure) || failure) return path;
  throw InputError("{}: no such file; a corpus is the PREFIX.bin and PREFIX.idx that `graft corpus` writes", path);
}

std::string with_folder(const std::string& path) {
  std::error_code reported_on_opening;
  fs::create_directories(fs::path(path).parent_path(), reported_on_opening);
  return path;
}

void flush_if_full(std::string& buffer, AtomicFile& file) {
  if (buffer.size() < kBufferBytes) return;
  file.write(buffer);
  buffer.clear();
}

}  // namespace

CorpusPaths::CorpusPaths(std::string prefix) {
  if (prefix.ends_with(".bin") || prefix.ends_with(".idx")) prefix.resize(prefix.size() - 4);
  bin = prefix + ".bin";
  idx = prefix + ".idx";
}

CorpusFiles::CorpusFiles(const std::string& prefix)
    : paths_(prefix), index_(existing(paths_.idx)), tokens_(existing(paths_.bin)) {
  read_header();
  check_sequences();
}

void CorpusFiles::read_header() {
  const std::string_view index = index_.bytes();
  if (index.size() < kHeaderBytes || !index.starts_with(kMagic)) {
    throw InputError("{}: doesn't start with the header of a Megatron index; write it with `graft corpus`", paths_.idx);
  }
  if (const auto version = load<uint64_t>(&index[kVersionAt]); version != kVersion) {
    throw InputError("{}: is version {} of the format, and only version {} is known", paths_.idx, version, kVersion);
  }
  const auto code = load<uint8_t>(&index[kTypeAt]);
  const auto* type = std::ranges::find(kTokenTypes, code, &TokenType::code);
  if (type == kTokenTypes.end()) {
    throw InputError("{}: token type {} is not an integer type; write the corpus again", paths_.idx, code);
  }
  token_bytes_ = type->bytes;
  load_token_ = type->load;

  const auto sequences = load<uint64_t>(&index[kSequencesAt]);
  const auto boundaries = load<uint64_t>(&index[kBoundariesAt]);
  constexpr uint64_t kBytesPerSequence = sizeof(int32_t) + sizeof(int64_t);  // Its length and its offset.
  const uint64_t expected = kHeaderBytes + kBytesPerSequence * sequences + sizeof(int64_t) * boundaries;
  if (std::max(sequences, boundaries) > index.size() ||
      (index.size() != expected && index.size() != expected + sequences)) {
    throw InputError("{}: its {} bytes don't fit the {} sequences of its header; it is cut short or damaged",
                     paths_.idx, index.size(), sequences);
  }
  documents_ = static_cast<int64_t>(sequences);
}

void CorpusFiles::check_sequences() const {
  int64_t end = 0;
  for (int64_t document = 0; document < documents_; ++document) {
    if (length(document) < 0 || byte_offset(document) != end) {
      throw InputError("{}: is damaged: sequence {} has {} tokens at byte {}, and the one before it ends at byte {}",
                       paths_.idx, document, length(document), byte_offset(document), end);
    }
    end += length(document) * token_bytes_;
  }
  if (end != std::ssize(tokens_.bytes())) {
    throw InputError("{}: has {} bytes, but {} describes {}; one of them is cut short, damaged or of another corpus",
                     paths_.bin, tokens_.bytes().size(), paths_.idx, end);
  }
}

int64_t CorpusFiles::length(int64_t document) const {
  return load<int32_t>(&index_.bytes()[kHeaderBytes + 4 * document]);
}

int64_t CorpusFiles::byte_offset(int64_t document) const {
  return load<int64_t>(&index_.bytes()[kHeaderBytes + 4 * documents_ + 8 * document]);
}

int64_t CorpusFiles::tokens_before(int64_t document) const {
  return (document == documents_ ? std::ssize(tokens_.bytes()) : byte_offset(document)) / token_bytes_;
}

void CorpusFiles::read(int64_t document, int64_t offset, int64_t count, int64_t vocabulary,
                       std::vector<int32_t>& ids) const {
  const char* first = tokens_.bytes().data() + byte_offset(document);
  for (int64_t at = offset; at < offset + count; ++at) {
    const int64_t id = load_token_(first + at * token_bytes_);
    if (id < 0 || id >= vocabulary) {
      throw InputError(
          "{}: token {} of sequence {} is {}, outside the model's vocabulary of {}; write the corpus with the model's "
          "tokenizer",
          paths_.bin, at, document, id, vocabulary);
    }
    ids.push_back(static_cast<int32_t>(id));
  }
}

uint64_t CorpusFiles::fingerprint() const {
  constexpr size_t kPieces = 256, kPieceBytes = 1 << 16;
  const std::string_view tokens = tokens_.bytes();
  uint64_t hash = checksum(index_.bytes().substr(kHeaderBytes, 4 * documents_));
  const size_t stride = std::max(kPieceBytes, tokens.size() / kPieces);
  for (size_t at = 0; at < tokens.size(); at += stride) hash = checksum(tokens.substr(at, kPieceBytes), hash);
  return hash;
}

CorpusWriter::CorpusWriter(const std::string& prefix, int64_t vocabulary)
    : paths_(prefix), is_wide_(vocabulary >= kWideVocabulary), bin_(with_folder(paths_.bin)) {}

void CorpusWriter::append(std::span<const int32_t> ids) {
  length_ += std::ssize(ids);
  if (length_ > std::numeric_limits<int32_t>::max()) {
    throw InputError("{}: a document has over 2^31 tokens, which the format can't index; split it", paths_.bin);
  }
  for (const int32_t id : ids) is_wide_ ? store(buffer_, id) : store(buffer_, static_cast<uint16_t>(id));
  tokens_ += std::ssize(ids);
  flush_if_full(buffer_, bin_);
}

void CorpusWriter::end_document() {
  if (length_ > 0) ++documents_;
  lengths_.push_back(static_cast<int32_t>(std::exchange(length_, 0)));
}

void CorpusWriter::write_index(AtomicFile& file) const {
  std::string buffer(kMagic);
  const auto put = [&](auto value) {
    store(buffer, value);
    flush_if_full(buffer, file);
  };
  put(kVersion);
  put(is_wide_ ? kInt32 : kUint16);
  put(documents_);
  put(uint64_t{lengths_.size() + 1});
  // As in Megatron, an empty document has a boundary but no sequence.
  for (const int32_t length : lengths_) {
    if (length > 0) put(length);
  }
  for (int64_t offset = 0; const int64_t length : lengths_) {
    if (length > 0) put(offset);
    offset += length * (is_wide_ ? 4 : 2);
  }
  put(int64_t{0});
  for (int64_t sequences = 0; const int32_t length : lengths_) put(length > 0 ? ++sequences : sequences);
  file.write(buffer);
}

void CorpusWriter::commit() {
  bin_.write(std::exchange(buffer_, {}));
  AtomicFile index(paths_.idx);
  write_index(index);
  // Two renames can't be one step. In this order a crash leaves a .bin with no .idx, never a pair that doesn't match.
  fs::remove(paths_.idx);
  bin_.commit();
  index.commit();
}

std::string describe_size(int64_t documents, int64_t tokens) {
  return fmt::format("{} document{}, {} token{}", fmt::group_digits(documents), documents == 1 ? "" : "s",
                     fmt::group_digits(tokens), tokens == 1 ? "" : "s");
}

}  // namespace graft::data
