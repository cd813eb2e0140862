// The scheduler under seeded random load, with a model whose "keys" say which tokens and adapter they came from.
#include "infer/scheduler.h"

#include <gtest/gtest.h>

#include <random>

#include "base/random.h"

namespace graft::infer {
namespace {

using kernels::kPageTokens;

constexpr int64_t kLongRowAbove = 40;

// For each token, a hash of all that its keys may depend on.
std::vector<uint64_t> keys_of(const Sequence& sequence) {
  std::vector<uint64_t> keys;
  keys.reserve(sequence.tokens.size());
  uint64_t key = derive(sequence.adapter(), std::ssize(sequence.tokens) > kLongRowAbove ? 1 : 0);
  for (const int32_t token : sequence.tokens) keys.push_back(key = derive(key, token));
  return keys;
}

Sequence sequence_of(std::vector<int32_t> prompt, int64_t max_tokens, uint64_t adapter, size_t index) {
  Sequence sequence{
      .request = {.prompt = prompt, .max_tokens = max_tokens}, .index = index, .tokens = std::move(prompt)};
  if (adapter != 0) sequence.request.adapter = std::make_shared<AdapterVersion>(AdapterVersion{.fingerprint = adapter});
  return sequence;
}

class Simulation {
 public:
  Simulation(const Limits& limits, int64_t pages, int64_t state_slots = 0)
      : scheduler(limits, pages, state_slots, kLongRowAbove, [](Sequence&, const std::set<uint64_t>&) { return true; }),
        limits_(limits),
        cache_(pages * kPageTokens),
        states_(state_slots) {}

  bool step() {
    const Scheduler::Plan plan = scheduler.next();
    std::vector<std::pair<uint64_t*, uint64_t>> reads;
    std::set<uint64_t> adapters;
    int64_t tokens = 0;
    for (const Chunk& chunk : plan.step) {
      if (chunk.restored_state >= 0) states_.at(chunk.state) = states_.at(chunk.restored_state);
    }
    for (const Chunk& chunk : plan.step) {
      const std::vector<uint64_t> keys = keys_of(owner_of(chunk));
      if (!states_.empty()) advance_state(chunk, keys);
      for (int64_t i = 0; i < chunk.earlier + std::ssize(chunk.tokens); ++i) {
        uint64_t& slot = cache_.at(chunk.pages.at(i / kPageTokens) * kPageTokens + i % kPageTokens);
        if (i >= chunk.earlier) slot = keys[i];
        reads.emplace_back(&slot, keys[i]);
      }
      tokens += std::ssize(chunk.tokens);
      if (chunk.adapter != 0) adapters.insert(chunk.adapter);
    }
    EXPECT_TRUE(std::ranges::all_of(reads, [](const auto& read) { return *read.first == read.second; }));
    EXPECT_LE(tokens, limits_.batch_tokens);
    EXPECT_LE(std::ssize(plan.step), limits_.running);
    EXPECT_LE(std::ssize(adapters), limits_.batch_adapters);
    for (size_t i = 0; i < plan.step.size(); ++i) {
      if (!plan.step[i].predicts()) continue;
      Sequence* sequence = plan.sequences[i];
      sequence->tokens.push_back(static_cast<int32_t>(keys_of(*sequence).back() % 2));
      sequence->done =
          std::ssize(sequence->tokens) >= std::ssize(sequence->request.prompt) + sequence->request.max_tokens;
      if (sequence->done) finished.push_back(sequence->index);
    }
    return !plan.step.empty();
  }

  Statistics statistics() const {
    Statistics now;
    scheduler.report(now);
    return now;
  }

  Scheduler scheduler;
  std::vector<size_t> finished;

 private:
  // A recurrent state is the key of the last token that it has seen.
  void advance_state(const Chunk& chunk, const std::vector<uint64_t>& keys) {
    uint64_t& state = states_.at(chunk.state);
    EXPECT_TRUE(chunk.earlier == 0 || state == keys[chunk.earlier - 1]);
    state = keys[chunk.earlier + chunk.tokens.size() - 1];
    if (chunk.saved_state >= 0) states_.at(chunk.saved_state) = state;
  }

  const Sequence& owner_of(const Chunk& chunk) {
    const Sequence* owner = nullptr;
    scheduler.for_each([&](const Sequence& each) {
      const bool has_pages = each.pages.size() >= chunk.pages.size() &&
                             std::equal(chunk.pages.begin(), chunk.pages.end(), each.pages.begin());
      if (has_pages && each.computed == chunk.earlier + std::ssize(chunk.tokens)) owner = &each;
    });
    if (owner == nullptr) throw std::logic_error("a chunk belongs to no sequence");
    return *owner;
  }

  Limits limits_;
  std::vector<uint64_t> cache_, states_;
};

TEST(Scheduler, EveryTokenSeesItsOwnHistoryAndEveryPageComesBack) {
  int64_t preemptions = 0, reused = 0;
  for (unsigned seed = 0; seed < 120; ++seed) {
    std::mt19937 random(seed);
    const auto between = [&](int64_t least, int64_t most) {
      return std::uniform_int_distribution(least, most)(random);
    };
    const Limits limits{
        .context = 96, .running = between(1, 9), .batch_tokens = between(1, 70), .batch_adapters = between(1, 3)};
    const bool is_recurrent = seed % 2 == 1;
    Simulation simulation(limits, between(6, 20), is_recurrent ? between(1, 12) : 0);
    size_t added = 0, cancelled = 0;
    for (bool busy = true; busy || added < 30; busy = simulation.step()) {
      for (int64_t more = between(-2, 2); more > 0 && added < 30; --more) {
        std::vector<int32_t> prompt(between(1, 60));
        prompt[between(0, std::ssize(prompt) - 1)] = 1;  // So most share a prefix.
        simulation.scheduler.add(sequence_of(prompt, between(1, 36), between(0, 3), added++));
      }
      simulation.scheduler.for_each([&](Sequence& each) {
        if (each.done || between(0, 2000) > 0) return;
        each.done = true;
        ++cancelled;
      });
    }
    while (simulation.step()) {
    }
    EXPECT_EQ(simulation.finished.size() + cancelled, added) << seed;
    EXPECT_EQ(simulation.statistics().cache_usage, 0) << seed;
    preemptions += simulation.statistics().preemptions;
    reused += simulation.statistics().cached_prompt_tokens;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(reused, 1000);
}

TEST(Scheduler, EqualPromptsInOneStepAreComputedOnceForEachAdapter) {
  Simulation simulation({.context = 96}, 30);
  for (size_t i = 0; i < 4; ++i) simulation.scheduler.add(sequence_of(std::vector<int32_t>(33), 1, i % 2, i));
  simulation.step();
  EXPECT_EQ(simulation.finished.size(), 4);
  EXPECT_EQ(simulation.statistics().cached_prompt_tokens, 2 * 32);
}

TEST(Scheduler, APopularAdapterDoesNotStarveAnother) {
  Simulation simulation({.context = 96, .running = 4, .batch_adapters = 1}, 30);
  for (size_t i = 0; i < 40; ++i) simulation.scheduler.add(sequence_of({1}, 1 + i % 5, i == 1 ? 2 : 1, i));
  while (simulation.step()) {
  }
  const auto place = std::ranges::find(simulation.finished, 1) - simulation.finished.begin();
  EXPECT_GT(place, 1);  // Others did pass it.
  EXPECT_LE(place, 5);
}

}  // namespace
}  // namespace graft::infer
