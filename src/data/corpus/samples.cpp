// Splits and blends corpora. The floating-point operations are exactly Megatron's, because the last bit decides ties.
#include "data/corpus/samples.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>

#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"
#include "base/plural.h"
#include "base/spelling.h"
#include "data/corpus/order.h"
#include "data/names.h"

namespace graft::data {

struct CorpusSamples::Parts {
  struct Pick {
    uint32_t source;
    uint32_t sample;
  };

  std::vector<SampleOrder> sources;
  std::vector<Pick> picks;  // Empty if there is no blend.
};

namespace {

using Parts = CorpusSamples::Parts;
using Weights = std::vector<double>;

constexpr std::array<std::string_view, 3> kSplitNames = {"training", "validation", "test"};
constexpr double kSurplus = 0.005;  // Megatron's margin on what each source of a blend is asked for.

// Adds in the same order as NumPy's sum: pairwise, over blocks that are added in eight lanes.
double numpy_sum(std::span<const double> values) {
  const size_t half = values.size() / 16 * 8;
  if (values.size() > 128) return numpy_sum(values.first(half)) + numpy_sum(values.subspan(half));
  const size_t whole = values.size() / 8 * 8;
  std::array<double, 8> lane{};
  for (size_t i = 0; i < whole; ++i) lane[i % 8] += values[i];
  const double sum = ((lane[0] + lane[1]) + (lane[2] + lane[3])) + ((lane[4] + lane[5]) + (lane[6] + lane[7]));
  return std::accumulate(values.begin() + whole, values.end(), sum);
}

Weights normalized(Weights weights) {
  const double sum = numpy_sum(weights);
  for (double& weight : weights) weight /= sum;
  return weights;
}

std::optional<double> number(std::string_view word) {
  double value = 0;
  const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (status != std::errc() || end != word.data() + word.size() || !(std::abs(value) < 1e300)) return std::nullopt;
  return value;
}

// Returns the four boundaries of the three splits, as fractions from 0 to 1.
Weights split_edges(std::string_view split) {
  const auto refusal = [&] {
    return InputError("{}: give the shares of training, validation and the test, as in 969,30,1",
                      spell("split", fmt::format("'{}'", split)));
  };
  Weights shares;
  for (size_t begin = 0, end = 0; end < split.size(); begin = end + 1) {
    end = std::min(split.find_first_of(",/", begin), split.size());
    const std::optional<double> share = number(trimmed(split.substr(begin, end - begin)));
    if (!share || *share < 0) throw refusal();
    shares.push_back(*share);
  }
  if (shares.empty() || shares.size() > kSplitNames.size() || shares[0] == 0) throw refusal();
  shares.resize(kSplitNames.size());
  Weights edges = {0};
  for (const double share : normalized(shares)) edges.push_back(edges.back() + share);
  return edges;
}

struct Blend {
  std::vector<CorpusRange> ranges;
  Weights weights;  // If empty, each corpus is weighted by its size.
};

Blend open_blend(const std::vector<std::string>& words) {
  if (words.empty()) throw InputError("{}: name a corpus that `graft corpus` wrote", spell("data-path"));
  const bool weighted = words.size() > 1 && number(words[0]);
  Blend blend;
  for (size_t at = 0; at < words.size(); ++at) {
    if (weighted) {
      const std::optional<double> weight = number(words[at]);
      if (!weight || *weight <= 0 || at + 1 == words.size()) {
        throw InputError("{}: at '{}': each prefix must follow a positive weight, as in 0.7 web 0.3 books",
                         spell("data-path"), words[at]);
      }
      blend.weights.push_back(*weight);
      ++at;
    }
    const auto files = std::make_shared<const CorpusFiles>(words[at]);
    blend.ranges.push_back({files, 0, files->documents()});
  }
  blend.weights = normalized(blend.weights);
  return blend;
}

// Returns one split's part of each corpus. Megatron loops for ever on a split with no tokens. Here that is an error for
// training, and otherwise a warning.
Blend part_of(const Blend& whole, const Weights& edges, size_t split, const CorpusRequest& request) {
  Blend part;
  for (size_t source = 0; source < whole.ranges.size(); ++source) {
    const CorpusRange& all = whole.ranges[source];
    // llrint rounds a tie to even, as Python's round() does.
    const auto edge = [&](size_t at) { return std::llrint(edges[at] * static_cast<double>(all.end)); };
    const CorpusRange range{all.files, edge(split), edge(split + 1)};
    if (range.tokens() > 0) {
      part.ranges.push_back(range);
      if (!whole.weights.empty()) part.weights.push_back(whole.weights[source]);
      continue;
    }
    const std::string problem = fmt::format(
        "{} ({}): {} leaves none of it for the {} set, since splits take whole documents", all.files->paths().bin,
        describe_size(all.end, all.tokens()), spell("split", request.split), kSplitNames[split]);
    if (split == 0) throw InputError("{}; raise the first share, or use more documents", problem);
    log::warn("{}", problem);
  }
  if (part.ranges.size() < whole.ranges.size()) part.weights = normalized(part.weights);
  return part;
}

// Each sample comes from the source that is furthest behind its share. Returns the number taken from each source.
std::vector<int64_t> pick(const Weights& weights, int64_t count, std::vector<Parts::Pick>& picks) {
  std::vector<int64_t> taken(weights.size());
  picks.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    const auto due = static_cast<double>(std::max<int64_t>(index, 1));
    const auto lag = [&](size_t source) { return weights[source] * due - static_cast<double>(taken[source]); };
    uint32_t chosen = 0;
    for (uint32_t source = 1; source < weights.size(); ++source) {
      if (lag(source) > lag(chosen)) chosen = source;
    }
    picks.push_back({chosen, static_cast<uint32_t>(taken[chosen]++)});
  }
  return taken;
}

Parts blended(const Blend& blend, int64_t wanted, const CorpusRequest& request) {
  Parts parts;
  Weights weights = blend.weights;
  int64_t count = blend.weights.empty() ? wanted : 0;
  for (size_t source = 0; source < blend.ranges.size(); ++source) {
    if (blend.weights.empty()) {
      const SampleOrder& epoch = parts.sources.emplace_back(blend.ranges[source], 0, request);
      weights.push_back(static_cast<double>(std::max<int64_t>(epoch.size(), 1)));
    } else {
      const double share = std::ceil(static_cast<double>(wanted) * weights[source]);
      parts.sources.emplace_back(blend.ranges[source], std::llrint(std::ceil(share * (1 + kSurplus))), request);
      count += std::llrint(share);
    }
  }
  const std::vector<int64_t> taken = pick(normalized(weights), count, parts.picks);
  // Where Megatron would run out of a source's samples and fail, that source gets more epochs.
  for (size_t source = 0; source < taken.size(); ++source) {
    if (taken[source] > parts.sources[source].size()) {
      parts.sources[source] = SampleOrder(blend.ranges[source], taken[source], request);
    }
  }
  return parts;
}

CorpusSamples samples_of(const Blend& whole, const Weights& edges, size_t split, const CorpusRequest& request) {
  const int64_t wanted = request.samples[split];
  if (wanted <= 0 || edges[split + 1] <= edges[split]) return CorpusSamples();
  if (wanted >= kMostSamples) {
    throw InputError("{} {} samples are too many to shuffle; ask for fewer iterations", wanted, kSplitNames[split]);
  }
  const Blend part = part_of(whole, edges, split, request);
  if (part.ranges.empty()) return CorpusSamples();
  if (whole.ranges.size() > 1 || !whole.weights.empty()) {
    return CorpusSamples(std::make_shared<const Parts>(blended(part, wanted, request)));
  }
  auto parts = std::make_shared<Parts>();
  parts->sources.emplace_back(part.ranges[0], wanted, request);
  return CorpusSamples(std::move(parts));
}

std::string fingerprint_of(const Blend& blend) {
  std::string facts;
  for (const CorpusRange& range : blend.ranges) facts += fmt::format("{:x} ", range.files->fingerprint());
  for (const double weight : blend.weights) facts += fmt::format("{} ", weight);
  return fmt::format("{:016x}", checksum(facts));
}

std::string summary_of(const Blend& blend) {
  int64_t documents = 0;
  int64_t tokens = 0;
  for (const CorpusRange& range : blend.ranges) {
    documents += range.end;
    tokens += range.tokens();
  }
  return fmt::format("{}, {}", counted(blend.ranges.size(), "corpus", "corpora"), describe_size(documents, tokens));
}

}  // namespace

int64_t CorpusSamples::size() const {
  if (parts_ == nullptr) return 0;
  return parts_->picks.empty() ? parts_->sources[0].size() : std::ssize(parts_->picks);
}

std::vector<int32_t> CorpusSamples::operator[](int64_t index) const {
  if (index < 0 || index >= size()) throw Error("sample {} was asked for, of a split that has {}", index, size());
  if (parts_->picks.empty()) return parts_->sources[0][index];
  const auto [source, sample] = parts_->picks[index];
  return parts_->sources[source][sample];
}

Corpus open_corpus(const CorpusRequest& request) {
  if (request.seed < 0 || request.seed >= int64_t{1} << 32) {
    throw InputError("{}: must be at least 0 and below 2^32, like NumPy's", spell("seed", request.seed));
  }
  if (request.sequence_length < 1 || request.sequence_length >= 1 << 30) {
    throw InputError("{}: must be at least 1 and below 2^30", spell("seq-length", request.sequence_length));
  }
  const Weights edges = split_edges(request.split);
  const Blend blend = open_blend(request.data_path);
  const auto samples = [&](size_t split) { return samples_of(blend, edges, split, request); };
  return {samples(0), samples(1), samples(2), fingerprint_of(blend), summary_of(blend)};
}

}  // namespace graft::data
