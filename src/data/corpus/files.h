// Megatron's indexed corpus. PREFIX.bin is token ids back to back; PREFIX.idx says where each sequence lies.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace graft::data {

struct CorpusPaths {
  explicit CorpusPaths(std::string prefix);  // It also accepts the name of either file.

  std::string bin, idx;
};

// Both files, mapped and checked against each other. Sampling takes each sequence as a document, as Megatron's does.
class CorpusFiles {
 public:
  explicit CorpusFiles(const std::string& prefix);

  const CorpusPaths& paths() const { return paths_; }
  int64_t documents() const { return documents_; }
  int64_t length(int64_t document) const;
  int64_t tokens_before(int64_t document) const;  // `document` may be documents().

  // Appends a part of a document. An id outside the vocabulary is an InputError.
  void read(int64_t document, int64_t offset, int64_t count, int64_t vocabulary, std::vector<int32_t>& ids) const;
  // A checksum of the lengths and the tokens: all of a small corpus, and evenly spread pieces of a large one.
  uint64_t fingerprint() const;

 private:
  void read_header();
  void check_sequences() const;
  int64_t byte_offset(int64_t document) const;

  CorpusPaths paths_;
  MappedFile index_, tokens_;
  int64_t documents_ = 0;
  int64_t token_bytes_ = 0;
  int64_t (*load_token_)(const char*) = nullptr;
};

// Leaves the files at `prefix` as they are until commit().
class CorpusWriter {
 public:
  CorpusWriter(const std::string& prefix, int64_t vocabulary);

  void append(std::span<const int32_t> ids);
  void end_document();
  void commit();

  int64_t documents() const { return documents_; }  // Counts only those with a token.
  int64_t tokens() const { return tokens_; }

 private:
  void write_index(AtomicFile& file) const;

  CorpusPaths paths_;
  bool is_wide_;  // Tokens are stored as i32, not u16.
  AtomicFile bin_;
  std::string buffer_;
  std::vector<int32_t> lengths_;
  int64_t length_ = 0;  // The tokens so far in the open document.
  int64_t documents_ = 0;
  int64_t tokens_ = 0;
};

// Returns, for example, "7,222 documents, 338,025 tokens".
std::string describe_size(int64_t documents, int64_t tokens);

}  // namespace graft::data
