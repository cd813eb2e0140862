#include "data/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "data/sequences.h"

namespace graft::data {
namespace {

using Places = Stored<std::string>;
using Histogram = std::map<int64_t, size_t>;

constexpr size_t kPlacesNamed = 4;

std::string with_commas(size_t number) { return fmt::to_string(fmt::group_digits(number)); }

uint64_t row_hash(const Example& example) { return checksum_of(example); }

// Finds rows by a hash, in 16 bytes for each.
class RowsByHash {
 public:
  RowsByHash(const Dataset& dataset, uint64_t (*hash)(const Example&)) : hash_(hash) {
    rows_.reserve(dataset.examples.size());
    for (const Example& example : dataset.examples) rows_.emplace_back(hash(example), rows_.size());
    std::ranges::sort(rows_);
  }

  std::optional<size_t> first_like(const Example& example) const {
    const uint64_t hash = hash_(example);
    const auto found = std::ranges::lower_bound(rows_, std::pair(hash, size_t{0}));
    return found != rows_.end() && found->first == hash ? std::optional(found->second) : std::nullopt;
  }

 private:
  uint64_t (*hash_)(const Example&);
  std::vector<std::pair<uint64_t, size_t>> rows_;
};

// Counts rows, and names the first few.
struct Tally {
  size_t count = 0;
  std::vector<std::string> named;

  void add_pair(const Dataset& dataset, size_t row, const Dataset& other, size_t other_row) {
    if (count++ < kPlacesNamed) named.push_back(dataset.places()[row] + " = " + other.places()[other_row]);
  }

  std::string line(std::string_view label) const {
    if (count == 0) return fmt::format("  {}: none\n", label);
    const std::string more = count > named.size() ? fmt::format(" and {} more", count - named.size()) : "";
    return fmt::format("  {}: {} ({}{})\n", label, with_commas(count), fmt::join(named, ", "), more);
  }
};

std::string line_if_any(std::string_view label, const Places& places) {
  Tally tally{places.size()};
  for (size_t row = 0; row < std::min(kPlacesNamed, places.size()); ++row) tally.named.push_back(places[row]);
  return places.empty() ? "" : tally.line(label);
}

std::string spread_line(std::string_view label, const Histogram& sizes, size_t rows) {
  const auto within = [&](size_t percent) {
    auto size = sizes.begin();
    for (size_t seen = size->second; 100 * seen < percent * rows; seen += size->second) ++size;
    return with_commas(size->first);
  };
  return fmt::format("  {}: least {}, median {}, 90% within {}, 99% within {}, most {}\n", label, within(0), within(50),
                     within(90), within(99), within(100));
}

}  // namespace

std::string summarize(const Dataset& dataset) {
  const auto [tokens, trained, longest, most_together] = dataset.totals;
  const size_t rows = dataset.examples.size();
  const std::string share = trained == 0 ? "all prompts" : fmt::format("{:.0f}% trained", 100.0 * trained / tokens);
  std::string summary = fmt::format("{} row{}, {} tokens ({}), longest {}", with_commas(rows), rows == 1 ? "" : "s",
                                    with_commas(tokens), share, with_commas(longest));
  const auto add = [&](const Places& places, const std::string& what) {
    if (!places.empty()) summary += fmt::format("; {} {}", with_commas(places.size()), what);
  };
  const std::string limit = with_commas(dataset.max_length);
  add(dataset.cut, fmt::format("cut at {} tokens", limit));
  add(dataset.dropped, fmt::format("dropped, with no answer in the first {} tokens", limit));
  add(dataset.blank, "skipped, with nothing to learn");
  add(dataset.bad, "skipped as bad");
  return summary;
}

std::string report(const Dataset& dataset) {
  const RowsByHash rows(dataset, row_hash);
  Tally duplicates;
  Histogram sizes, trained;
  size_t row = 0;
  for (const Example& example : dataset.examples) {
    ++sizes[example.longest_sequence()];
    ++trained[example.trained_tokens()];
    if (const size_t first = *rows.first_like(example); first != row) duplicates.add_pair(dataset, row, dataset, first);
    ++row;
  }
  return summarize(dataset) + "\n" + spread_line("tokens in a row", sizes, row) +
         spread_line("trained in a row", trained, row) + line_if_any("cut", dataset.cut) +
         line_if_any("dropped", dataset.dropped) + line_if_any("nothing to learn", dataset.blank) +
         duplicates.line("duplicates");
}

std::string report_shares(const Dataset& dataset, const std::vector<std::string>& sources,
                          const std::vector<double>& shares) {
  std::string lines;
  for (size_t source = 0; source < shares.size(); ++source) {
    const size_t rows = dataset.source_sizes()[source];
    lines +=
        fmt::format("  {}: {:.1f}% of each epoch, which takes {} {:.2f} times\n", sources[source], 100 * shares[source],
                    rows == 1 ? "its one row" : fmt::format("each of its {} rows", with_commas(rows)),
                    shares[source] * static_cast<double>(dataset.examples.size()) / static_cast<double>(rows));
  }
  return lines;
}

std::string report_overlap(const Dataset& training, const Dataset& validation) {
  const RowsByHash rows(training, row_hash);
  const RowsByHash prompts(training, last_prompt_checksum);
  Tally shared_rows, shared_prompts;
  for (size_t row = 0; row < validation.examples.size(); ++row) {
    const Example example = validation.examples[row];
    if (const auto same = rows.first_like(example)) {
      shared_rows.add_pair(validation, row, training, *same);
    } else if (const auto asked = prompts.first_like(example)) {
      shared_prompts.add_pair(validation, row, training, *asked);
    }
  }
  return shared_rows.line("also in the training data") +
         shared_prompts.line("with a training row's prompt, and another answer");
}

}  // namespace graft::data
