#include "infer/scheduler.h"

#include <algorithm>

#include "kernels/types.h"

namespace graft::infer {
namespace {

using kernels::kPageTokens;

// A token whose logits are kept counts as this many in a step's budget, which bounds the memory of those logits.
constexpr int64_t kScoredTokenCost = 4;

const PageKey& key_of_page(Sequence& sequence, int64_t page) {
  std::copy_n(sequence.tokens.begin() + page * kPageTokens, kPageTokens, sequence.next_key.tokens.begin());
  return sequence.next_key;
}

}  // namespace

void Scheduler::for_each(const std::function<void(Sequence&)>& visit) {
  std::ranges::for_each(running_, visit);
  std::ranges::for_each(waiting_, visit);
}

void Scheduler::drop_done() {
  for (Sequence& sequence : running_) {
    if (sequence.done) release(sequence);
  }
  for (auto* list : {&running_, &waiting_}) list->remove_if(std::mem_fn(&Sequence::done));
}

void Scheduler::forget(Sequence& sequence) {
  pool_.release(std::exchange(sequence.pages, {}));
  sequence.computed = 0;
  sequence.next_key = {sequence.adapter(), is_long(sequence)};
}

void Scheduler::release(Sequence& sequence) {
  forget(sequence);
  if (const auto slot = std::exchange(sequence.state, std::nullopt)) states_.release(*slot);
}

// Gives back the shared pages that lie beyond the last snapshot. `serials` are the pages' serial numbers.
void Scheduler::rewind_to_snapshot(Sequence& sequence, std::span<const uint64_t> serials) {
  // Where this prompt parts from the cached ones, later prompts are likely to as well. Its end is where a chat goes on.
  if (limits_.reuses_prefixes)
    sequence.snapshot_points = {sequence.computed, (std::ssize(sequence.tokens) - 1) / kPageTokens * kPageTokens};
  sequence.restored_state.reset();
  size_t kept = serials.size();
  for (; kept > 0; --kept) {
    sequence.restored_state = states_.find_snapshot(serials[kept - 1]);
    if (sequence.restored_state) break;
  }
  pool_.release(std::span(sequence.pages).subspan(kept));
  sequence.pages.resize(kept);
  sequence.computed = std::ssize(sequence.pages) * kPageTokens;
  sequence.next_key.parent = kept > 0 ? serials[kept - 1] : 0;
}

// Takes pages for all the tokens that the sequence has, so that a prompt that starts can also finish.
bool Scheduler::find_pages(Sequence& sequence) {
  const int64_t needed = kernels::ceil_div(std::ssize(sequence.tokens), kPageTokens);
  if (needed - std::ssize(sequence.pages) > pool_.available()) return false;
  while (std::ssize(sequence.pages) < needed) sequence.pages.push_back(pool_.take());
  return true;
}

bool Scheduler::start(Sequence& sequence) {
  forget(sequence);
  const bool is_recurrent = states_.size() > 0;
  if (is_recurrent) sequence.state = states_.take();
  if (is_recurrent && !sequence.state) return false;
  std::vector<uint64_t> serials;
  // The last token is always computed, since its logits aren't kept.
  while (!sequence.is_being_scored() && sequence.computed + kPageTokens < std::ssize(sequence.tokens)) {
    const auto found = pool_.share(key_of_page(sequence, std::ssize(sequence.pages)));
    if (!found) break;
    sequence.pages.push_back(found->page);
    sequence.next_key.parent = serials.emplace_back(found->serial);
    sequence.computed += kPageTokens;
  }
  if (is_recurrent) rewind_to_snapshot(sequence, serials);
  if (!find_pages(sequence)) {
    release(sequence);
    return false;
  }
  if (!sequence.began) {
    sequence.began = Replies::Clock::now();
    sequence.reused_tokens = sequence.computed;
    prompt_tokens_ += std::ssize(sequence.tokens);
    reused_tokens_ += sequence.computed;
  }
  return true;
}

void Scheduler::schedule(Sequence& sequence) {
  const int64_t first = sequence.computed;
  const int64_t cost = sequence.is_being_scored() ? kScoredTokenCost : 1;
  int64_t end = std::min(std::ssize(sequence.tokens), first + kernels::ceil_div(budget_, cost));
  for (const int64_t point : sequence.snapshot_points) {
    if (point > first) end = std::min(end, point);
  }
  chunks_.emplace_back(Chunk{sequence.adapter(),
                             {sequence.tokens.begin() + first, sequence.tokens.begin() + end},
                             first,
                             std::ssize(sequence.tokens),
                             {sequence.pages.begin(), sequence.pages.begin() + kernels::ceil_div(end, kPageTokens)},
                             sequence.state.value_or(-1),
                             std::exchange(sequence.restored_state, std::nullopt).value_or(-1),
                             -1,
                             sequence.is_being_scored()},
                       &sequence);
  budget_ -= cost * (end - first);
  sequence.computed = end;
  if (!limits_.reuses_prefixes) return;
  // The pages are published before they are filled. Each block stores all of a step's keys before it attends, so
  // another sequence with the same prefix can use them in this very step.
  for (int64_t page = first / kPageTokens; page < end / kPageTokens; ++page)
    sequence.next_key.parent = pool_.publish(sequence.pages[page], key_of_page(sequence, page));
  if (std::ranges::count(sequence.snapshot_points, end) > 0)
    chunks_.back().first.saved_state = states_.add_snapshot(sequence.next_key.parent).value_or(-1);
}

// A sequence that is waiting for room for its adapter lets later ones pass, but no more than a batch of them.
void Scheduler::admit() {
  std::set<uint64_t> adapters;
  for (const Sequence& sequence : running_) adapters.insert(sequence.adapter());
  adapters.erase(0);
  for (auto next = waiting_.begin(); next != waiting_.end() && budget_ > 0 && std::ssize(running_) < limits_.running;) {
    const auto place = next++;
    Sequence& sequence = *place;
    const bool is_new = sequence.adapter() != 0 && !adapters.contains(sequence.adapter());
    if (is_new && std::ssize(adapters) >= limits_.batch_adapters) continue;
    if (place != waiting_.begin() && waiting_.front().overtaken >= limits_.running) return;
    if (is_new && !prepare_(sequence, adapters)) {
      waiting_.erase(place);
      continue;
    }
    if (!start(sequence)) return;
    if (is_new) adapters.insert(sequence.adapter());
    if (place != waiting_.begin()) ++waiting_.front().overtaken;
    running_.splice(running_.end(), waiting_, place);
    schedule(sequence);
  }
}

Scheduler::Plan Scheduler::next() {
  drop_done();
  states_.begin_step();
  budget_ = limits_.batch_tokens;
  const int64_t preemptions = preemptions_;
  for (auto place = running_.begin(); place != running_.end() && budget_ > 0;) {
    if (place->next_key.long_row != is_long(*place)) forget(*place);
    if (find_pages(*place)) {
      schedule(*place++);
      continue;
    }
    const auto youngest = std::prev(running_.end());
    if (youngest == place) ++place;
    release(*youngest);
    waiting_.splice(waiting_.begin(), running_, youngest);
    ++preemptions_;
  }
  if (preemptions_ == preemptions) admit();

  std::ranges::stable_sort(chunks_, {}, [](const auto& each) { return each.first.adapter; });
  Plan plan;
  for (auto& [chunk, sequence] : std::exchange(chunks_, {})) {
    plan.sequences.push_back(sequence);
    plan.step.push_back(std::move(chunk));
  }
  return plan;
}

void Scheduler::report(Statistics& statistics) const {
  const auto names = [](const std::list<Sequence>& sequences) {
    std::set<std::string> all;
    for (const Sequence& sequence : sequences) {
      if (sequence.request.adapter) all.insert(sequence.request.adapter->name);
    }
    return all;
  };
  statistics.running = std::ssize(running_);
  statistics.waiting = std::ssize(waiting_);
  statistics.running_adapters = names(running_);
  statistics.waiting_adapters = names(waiting_);
  statistics.cache_usage = 1 - static_cast<double>(pool_.available()) / static_cast<double>(pool_.size());
  statistics.prompt_tokens = prompt_tokens_;
  statistics.cached_prompt_tokens = reused_tokens_;
  statistics.preemptions = preemptions_;
}

}  // namespace graft::infer
