// Samples from Megatron's indexed corpora, in Megatron's order.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace graft::data {

// One split's samples. Cheap to copy.
class CorpusSamples {
 public:
  struct Parts;
  explicit CorpusSamples(std::shared_ptr<const Parts> parts = {}) : parts_(std::move(parts)) {}

  int64_t size() const;  // It is at least the number asked for, or 0 if the split is empty or unwanted.
  // Returns sequence_length + 1 tokens. An id outside the vocabulary is an InputError.
  std::vector<int32_t> operator[](int64_t index) const;

 private:
  std::shared_ptr<const Parts> parts_;
};

struct CorpusRequest {
  std::vector<std::string> data_path;  // Prefixes, or weights and prefixes in turn.
  std::string split = "969,30,1";
  int64_t sequence_length = 0;
  int64_t vocabulary = 0;
  int64_t seed = 1234;
  std::array<int64_t, 3> samples{};  // The numbers of training, validation and test samples that are needed.
};

struct Corpus {
  CorpusSamples training, validation, test;
  std::string fingerprint;  // Hashes the files' contents and weights, but not their paths.
  std::string summary;      // "1 corpus, 7,222 documents, 338,025 tokens"
};

// Maps the files. Throws an InputError for a damaged one, or if there is nothing to train on.
Corpus open_corpus(const CorpusRequest& request);

}  // namespace graft::data
