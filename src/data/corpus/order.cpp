#include "data/corpus/order.h"

#include <algorithm>
#include <bit>
#include <random>

#include "base/error.h"

namespace graft::data {
namespace {

// Shuffles as NumPy's RandomState.shuffle does, with exactly the same random draws.
template <class T>
void shuffle(std::span<T> items, std::mt19937& random) {
  for (uint64_t count = items.size(); count > 1; --count) {
    const uint64_t mask = std::bit_ceil(count) - 1;
    uint64_t other = random() & mask;
    while (other >= count) other = random() & mask;
    std::swap(items[count - 1], items[other]);
  }
}

template <class T>
void shuffle_two_parts(std::vector<T>& items, int64_t first_part, std::mt19937& random) {
  shuffle(std::span(items).first(first_part), random);
  shuffle(std::span(items).subspan(first_part), random);
}

}  // namespace

SampleOrder::SampleOrder(CorpusRange range, int64_t wanted, const CorpusRequest& request)
    : range_(std::move(range)), sequence_length_(request.sequence_length), vocabulary_(request.vocabulary) {
  const int64_t tokens = range_.tokens();
  const int64_t documents = range_.end - range_.begin;
  const auto samples_in = [&](int64_t epochs) { return (epochs * tokens - 1) / sequence_length_; };
  const int64_t epochs = wanted * sequence_length_ / tokens + 1;
  if (epochs > kMostSamples / documents || samples_in(epochs) > kMostSamples) {
    throw InputError("{}: {} samples take {} epochs of {}, which is too many to shuffle; ask for fewer iterations",
                     range_.files->paths().bin, wanted, epochs, describe_size(documents, tokens));
  }
  // A last epoch that is only partly used is shuffled by itself, so that the earlier ones are seen in full.
  const bool last_apart =
      epochs > 1 && wanted - samples_in(epochs - 1) < static_cast<int64_t>(0.8 * static_cast<double>(samples_in(1)));
  const int64_t together = last_apart ? epochs - 1 : epochs;

  std::mt19937 random(request.seed);
  documents_.resize(epochs * documents);
  for (size_t place = 0; place < documents_.size(); ++place) documents_[place] = place % documents;
  shuffle_two_parts(documents_, together * documents, random);
  find_sample_starts(samples_in(epochs));
  shuffle_two_parts(starts_, samples_in(together), random);
}

void SampleOrder::find_sample_starts(int64_t samples) {
  starts_.reserve(samples);
  uint32_t place = 0;
  for (int64_t offset = 0; size() < samples; offset += sequence_length_) {
    while (offset >= length_at(place)) offset -= length_at(place++);
    starts_.push_back({place, static_cast<int32_t>(offset)});
  }
}

std::vector<int32_t> SampleOrder::operator[](int64_t index) const {
  const Start start = starts_.at(index);
  std::vector<int32_t> ids;
  ids.reserve(sequence_length_ + 1);
  for (size_t place = start.place; std::ssize(ids) <= sequence_length_; ++place) {
    const int64_t offset = place == start.place ? start.offset : 0;
    const int64_t count = std::min(length_at(place) - offset, sequence_length_ + 1 - std::ssize(ids));
    range_.files->read(range_.begin + documents_[place], offset, count, vocabulary_, ids);
  }
  return ids;
}

}  // namespace graft::data
