// The order in which Megatron's GPTDataset gives the samples of one corpus.
#pragma once

#include <memory>

#include "data/corpus/files.h"
#include "data/corpus/samples.h"

namespace graft::data {

// Documents [begin, end) of a corpus.
struct CorpusRange {
  std::shared_ptr<const CorpusFiles> files;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t tokens() const { return files->tokens_before(end) - files->tokens_before(begin); }
};

// Some epochs of the documents are shuffled, joined, and split into samples that share a token with their neighbours.
// The samples are then shuffled too.
class SampleOrder {
 public:
  // Takes the fewest epochs that give `wanted` samples, and at least one. The range must have a token.
  SampleOrder(CorpusRange range, int64_t wanted, const CorpusRequest& request);

  int64_t size() const { return std::ssize(starts_); }
  std::vector<int32_t> operator[](int64_t index) const;

 private:
  struct Start {
    uint32_t place;  // An index into documents_.
    int32_t offset;
  };

  int64_t length_at(size_t place) const { return range_.files->length(range_.begin + documents_[place]); }
  void find_sample_starts(int64_t samples);

  CorpusRange range_;
  int64_t sequence_length_;
  int64_t vocabulary_;
  std::vector<uint32_t> documents_;  // The shuffled documents, counted from the range's first.
  std::vector<Start> starts_;
};

// Indices into samples and documents have 32 bits. Beyond that they wouldn't fit in memory anyway.
inline constexpr int64_t kMostSamples = int64_t{1} << 32;

}  // namespace graft::data
