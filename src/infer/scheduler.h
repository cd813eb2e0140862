// Continuous batching: decides which tokens of which sequences each step computes, and where their keys go.
#pragma once

#include <functional>

#include "infer/engine.h"
#include "infer/page_pool.h"
#include "infer/state_pool.h"
#include "infer/step.h"

namespace graft::infer {

struct Sequence {
  Request request;
  std::shared_ptr<Replies::Channel> channel;
  size_t index = 0;             // Its index in the channel.
  std::vector<int32_t> tokens;  // The prompt and the reply so far.
  bool done = false;            // The next step drops it.
  std::unique_ptr<TokenMask> mask;
  std::vector<Token> prompt_scores;  // See Replies::Piece.

  // The scheduler owns the fields below.
  std::optional<Replies::Clock::time_point> began;
  int64_t reused_tokens = 0;  // The tokens that it found in the cache when it began.
  int64_t computed = 0;
  std::vector<int64_t> pages;
  PageKey next_key;  // The key of the page that is being filled, without its tokens.
  int64_t overtaken = 0;
  // These are for a recurrent model: its slot, the snapshot that its next chunk starts from, and the numbers of tokens
  // after which its state is worth a snapshot.
  std::optional<int64_t> state, restored_state;
  std::array<int64_t, 2> snapshot_points{};

  uint64_t adapter() const { return request.adapter ? request.adapter->fingerprint : 0; }
  bool is_being_scored() const { return request.scores_prompt && tokens.size() == request.prompt.size(); }
};

// First come, first served. When pages run out, the youngest sequence gives up its own and is computed again later.
class Scheduler {
 public:
  // Readies a sequence's adapter, without unloading those `in_use`. False if that failed, and the sequence is done.
  using Prepare = std::function<bool(Sequence& sequence, const std::set<uint64_t>& in_use)>;

  struct Plan {
    Step step;
    std::vector<Sequence*> sequences;  // One for each chunk.
  };

  // The pages must hold limits.context tokens. `state_slots` is 0 unless the model is recurrent. A sequence longer than
  // `long_row_above` is a PageKey::long_row.
  Scheduler(const Limits& limits, int64_t pages, int64_t state_slots, std::optional<int64_t> long_row_above,
            Prepare prepare)
      : limits_(limits),
        pool_(pages),
        states_(state_slots),
        long_row_above_(long_row_above),
        prepare_(std::move(prepare)) {}

  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  void for_each(const std::function<void(Sequence&)>& visit);
  void drop_done();
  // The step must be run: later ones rely on the pages that it fills.
  Plan next();
  // Fills in what a scheduler knows.
  void report(Statistics& statistics) const;

 private:
  bool is_long(const Sequence& sequence) const {
    return long_row_above_ && std::ssize(sequence.tokens) > *long_row_above_;
  }
  void forget(Sequence& sequence);
  void release(Sequence& sequence);
  void rewind_to_snapshot(Sequence& sequence, std::span<const uint64_t> serials);
  bool find_pages(Sequence& sequence);
  bool start(Sequence& sequence);
  void admit();
  void schedule(Sequence& sequence);

  Limits limits_;
  PagePool pool_;
  StatePool states_;
  std::optional<int64_t> long_row_above_;
  Prepare prepare_;
  std::list<Sequence> running_, waiting_;
  std::vector<std::pair<Chunk, Sequence*>> chunks_;  // These belong to the step that is being planned.
  int64_t budget_ = 0;                               // The tokens that this step may still take.
  int64_t prompt_tokens_ = 0, reused_tokens_ = 0, preemptions_ = 0;
};

}  // namespace graft::infer
