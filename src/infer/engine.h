// Answers requests from many threads in shared batches. This header needs no LibTorch.
#pragma once

#include <chrono>
#include <set>

#include "base/error.h"
#include "infer/request.h"

namespace graft::infer {

class Model;

struct Limits {
  int64_t context = 0;         // The most tokens in a prompt and its reply.
  int64_t running = 128;       // The most sequences in a batch.
  int64_t waiting = 256;       // The most sequences that may queue beyond those.
  int64_t batch_tokens = 512;  // A longer prompt goes in over several steps.
  int64_t batch_adapters = 64;
  int64_t loaded_adapters = 64;  // This is at least batch_adapters.
  bool reuses_prefixes = true;
};

// The first five fields describe the present. The others are totals since the start.
struct Statistics {
  int64_t running = 0, waiting = 0;
  std::set<std::string> running_adapters, waiting_adapters;
  int64_t loaded_adapters = 0;
  double cache_usage = 0;  // The fraction of the pages that sequences hold.
  int64_t steps = 0;
  std::map<int64_t, int64_t> steps_by_models;  // The key is how many models a batch mixed. The base is one.
  int64_t prompt_tokens = 0, cached_prompt_tokens = 0, generated_tokens = 0;
  int64_t preemptions = 0, adapter_loads = 0, adapter_evictions = 0;
};

// The queue is full.
class Busy : public Error {
 public:
  using Error::Error;
};

// The replies to requests that were submitted together. Destroying it cancels what is left of them.
class Replies {
 public:
  using Clock = std::chrono::steady_clock;

  struct Piece {
    size_t index = 0;  // The index of its request.
    Token token;
    Clock::time_point began, made;  // When the request left the queue, and when this token was chosen.
    // With Request::scores_prompt, the first piece has one of these for each token of the prompt. Nothing predicts the
    // prompt's first token, so its log-probability is NaN.
    std::vector<Token> prompt_scores;
  };

  struct Channel;
  explicit Replies(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}
  Replies(Replies&&) = default;
  Replies& operator=(Replies&&) = delete;
  ~Replies();

  // Returns the tokens made since the last call, in order; none if `patience` runs out first. Throws if a request
  // failed.
  std::vector<Piece> take(std::chrono::milliseconds patience);
  // Tokens that were already made may still come.
  void cancel(size_t index);

 private:
  std::shared_ptr<Channel> channel_;
};

// One thread calls `run` or `step`; any thread may call the rest.
class Engine {
 public:
  Engine(Model& model, const Limits& limits);
  ~Engine();

  const Limits& limits() const;
  int64_t vocabulary() const;  // The base's.

  // Reads all of an adapter, and throws an InputError unless it can be served. It is loaded when a request needs it.
  std::shared_ptr<const AdapterVersion> check_adapter(const std::string& name, const fs::path& folder) const;
  // Loads an adapter now, if there is room. Call it only before `run`.
  void preload(const std::shared_ptr<const AdapterVersion>& adapter);
  // The engine frees an adapter's weights soon after its last AdapterVersion has gone. This has it look now, and waits
  // for that, but not for a long step.
  void release_unused_adapters();

  // Queues all of the requests or none. Throws Busy, or an InputError for an empty or too long prompt or a token that
  // the model lacks.
  Replies submit(std::vector<Request> requests);
  Statistics statistics() const;

  // Takes one step, unless there is nothing to do.
  bool step();
  // Takes steps until `stop`. When it returns or throws, every request that is left fails, and so does any later one.
  void run();
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace graft::infer
