#include "infer/engine.h"

#include <ATen/Parallel.h>

#include "infer/adapter_pool.h"
#include "infer/channel.h"
#include "infer/sampler.h"
#include "infer/scheduler.h"

namespace graft::infer {
namespace {

constexpr std::chrono::seconds kLongestIdle{30};
// An idle engine still takes an empty step this often, to free an unloaded adapter that a last request was holding.
constexpr std::chrono::milliseconds kIdleStepInterval{250};

std::optional<int64_t> long_row_above(const model::Config& config) {
  if (!config.attention.rope || !config.rope_depends_on_length()) return std::nullopt;
  return config.attention.rope->original_positions;
}

void check(const Request& request, int64_t vocabulary, int64_t context) {
  if (request.prompt.empty()) throw InputError("the prompt is empty");
  if (std::ssize(request.prompt) >= context) {
    throw InputError("the prompt has {} tokens, which leaves none of the model's {} for a reply", request.prompt.size(),
                     context);
  }
  const auto check_token = [&](int32_t id, const char* place) {
    if (id < 0 || id >= vocabulary)
      throw InputError("{} has token {}, but the model has only {}", place, id, vocabulary);
  };
  for (const int32_t id : request.prompt) check_token(id, "the prompt");
  for (const auto& [id, bias] : request.sampling.logit_bias) check_token(id, "logit_bias");
  if (request.constraint && request.stop_tokens.empty())
    throw InputError("the model has no end token, so a constrained reply couldn't end; set eos_token_id in its config");
}

void fail(Sequence& sequence, const std::exception_ptr& cause) {
  sequence.done = true;
  sequence.channel->fail(cause);
}

}  // namespace

struct Engine::State {
  State(Model& served, const Limits& given)
      : model(served),
        limits(given),
        adapters(model, limits.loaded_adapters),
        scheduler(limits, model.pages(), model.state_slots(), long_row_above(model.config()),
                  [this](Sequence& sequence, const std::set<uint64_t>& in_use) { return prepare(sequence, in_use); }) {}

  bool prepare(Sequence& sequence, const std::set<uint64_t>& in_use) {
    try {
      adapters.require(sequence.request.adapter, in_use);
    } catch (const InputError& error) {
      fail(sequence, std::make_exception_ptr(Error("{}", error.what())));  // It isn't the request's fault.
    }
    return !sequence.done;
  }

  Replies::Piece extend(Sequence& sequence, const Tensor& logits) const {
    const Request& request = sequence.request;
    if (request.constraint && !sequence.mask) sequence.mask = request.constraint();
    Token token = sample(logits, request, sequence.tokens, sequence.mask.get());
    token.cached_tokens = sequence.reused_tokens;
    sequence.tokens.push_back(token.chosen.id);
    const int64_t length = std::ssize(sequence.tokens);
    if (std::ranges::find(request.stop_tokens, token.chosen.id) != request.stop_tokens.end()) {
      token.finish = Finish::kStop;
    } else if (length - std::ssize(request.prompt) >= request.max_tokens || length >= limits.context) {
      token.finish = Finish::kLength;
    }
    sequence.done = token.finish != Finish::kNotYet;
    const auto now = Replies::Clock::now();
    return {sequence.index, std::move(token), sequence.began.value_or(now), now,
            std::exchange(sequence.prompt_scores, {})};
  }

  // Scores the prompts' tokens that this step's logits predict. Returns the sequences that go on, with their logits.
  static std::vector<std::pair<Sequence*, Tensor>> score_prompts(const Scheduler::Plan& plan,
                                                                 std::span<const Tensor> logits) {
    std::vector<std::pair<Sequence*, Tensor>> predicting;
    for (size_t i = 0; i < plan.step.size(); logits = logits.subspan(plan.step[i++].outputs())) {
      const Chunk& chunk = plan.step[i];
      Sequence& sequence = *plan.sequences[i];
      if (chunk.predicts()) predicting.emplace_back(&sequence, logits[chunk.outputs() - 1]);
      if (!chunk.scores_all) continue;
      sequence.prompt_scores.resize(chunk.length, {.chosen = {sequence.tokens[0], NAN}});
      at::parallel_for(0, chunk.outputs() - int64_t{chunk.predicts()}, 1, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t next = chunk.earlier + row + 1;
          sequence.prompt_scores[next] =
              score(logits[row].tensor_data(), sequence.tokens[next], sequence.request.logprobs.value_or(0));
        }
      });
    }
    return predicting;
  }

  void take_in() {
    const std::lock_guard lock(mutex);
    for (Sequence& sequence : std::exchange(inbox, {})) scheduler.add(std::move(sequence));
    scheduler.report(statistics);
    releases_begun = releases_asked;
  }

  void publish(int64_t models = 0, int64_t tokens = 0) {
    const std::lock_guard lock(mutex);
    scheduler.report(statistics);
    adapters.report(statistics);
    if (std::exchange(releases_done, releases_begun) != releases_begun) released.notify_all();
    statistics.generated_tokens += tokens;
    if (models == 0) return;
    ++statistics.steps;
    ++statistics.steps_by_models[models];
  }

  bool step() {
    take_in();
    std::set<uint64_t> wanted;
    scheduler.for_each([&](Sequence& sequence) {
      sequence.done |= sequence.channel->cancelled[sequence.index];
      wanted.insert(sequence.adapter());
    });
    adapters.drop_orphans(wanted);
    const Scheduler::Plan plan = scheduler.next();
    publish();
    if (plan.step.empty()) return false;
    std::set<uint64_t> models;
    for (const Chunk& chunk : plan.step) models.insert(chunk.adapter);
    adapters.touch(models);

    const auto predicting = score_prompts(plan, model.logits(plan.step));
    std::vector<std::pair<std::shared_ptr<Replies::Channel>, Replies::Piece>> made(predicting.size());
    at::parallel_for(0, std::ssize(predicting), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Sequence& sequence = *predicting[i].first;
        try {
          made[i] = {sequence.channel, extend(sequence, predicting[i].second.tensor_data())};
        } catch (const Error&) {
          fail(sequence, std::current_exception());
        }
      }
    });
    // Whoever gets a last token finds its place in the queue free, and the figures up to date.
    scheduler.drop_done();
    publish(std::ssize(models), std::ssize(made));
    for (auto& [channel, piece] : made) {
      if (channel) channel->send(std::move(piece));
    }
    return true;
  }

  void close(const std::exception_ptr& cause) {
    {
      const std::lock_guard lock(mutex);
      stopping = true;
    }
    take_in();
    scheduler.for_each([&](Sequence& sequence) { fail(sequence, cause); });
  }

  Model& model;
  Limits limits;
  AdapterPool adapters;
  Scheduler scheduler;

  mutable std::mutex mutex;  // It guards the members below.
  std::condition_variable woken, released;
  // Calls to release_unused_adapters: all so far, those before this step began, and those that a step has served.
  int64_t releases_asked = 0, releases_begun = 0, releases_done = 0;
  std::vector<Sequence> inbox;
  Statistics statistics;  // These don't count the inbox.
  bool stopping = false;
};

Engine::Engine(Model& model, const Limits& limits) : state_(std::make_unique<State>(model, limits)) {
  TORCH_INTERNAL_ASSERT(limits.context <= model.pages() * kernels::kPageTokens);
  TORCH_INTERNAL_ASSERT(model.state_bytes() == 0 || model.state_slots() > 0);
}

Engine::~Engine() = default;

const Limits& Engine::limits() const { return state_->limits; }

int64_t Engine::vocabulary() const { return state_->model.vocabulary(); }

std::shared_ptr<const AdapterVersion> Engine::check_adapter(const std::string& name, const fs::path& folder) const {
  return std::make_shared<const AdapterVersion>(state_->model.check(name, folder));
}

void Engine::preload(const std::shared_ptr<const AdapterVersion>& adapter) {
  if (!state_->adapters.is_full()) state_->adapters.require(adapter, {});
  state_->publish();
}

void Engine::release_unused_adapters() {
  std::unique_lock lock(state_->mutex);
  const int64_t asked = ++state_->releases_asked;
  state_->woken.notify_one();
  state_->released.wait_for(lock, kIdleStepInterval, [&] { return state_->releases_done >= asked; });
}

Replies Engine::submit(std::vector<Request> requests) {
  const Limits& limits = state_->limits;
  const int64_t room = limits.running + limits.waiting;
  if (std::ssize(requests) > room)
    throw InputError("that is {} replies at once, and the most is {}", requests.size(), room);
  for (const Request& request : requests)
    check(request, request.adapter ? request.adapter->vocabulary : vocabulary(), limits.context);

  auto channel = std::make_shared<Replies::Channel>(requests.size());
  const std::lock_guard lock(state_->mutex);
  if (state_->stopping) throw Error("the server is stopping");
  const int64_t open = state_->statistics.running + state_->statistics.waiting + std::ssize(state_->inbox);
  if (open + std::ssize(requests) > room) throw Busy("the queue is full, with {} replies under way; try again", open);
  for (size_t i = 0; i < requests.size(); ++i) {
    std::vector<int32_t> tokens = requests[i].prompt;
    state_->inbox.push_back({std::move(requests[i]), channel, i, std::move(tokens)});
  }
  state_->woken.notify_one();
  return Replies(std::move(channel));
}

Statistics Engine::statistics() const {
  const std::lock_guard lock(state_->mutex);
  Statistics statistics = state_->statistics;
  statistics.waiting += std::ssize(state_->inbox);
  return statistics;
}

bool Engine::step() { return state_->step(); }

void Engine::run() {
  State& state = *state_;
  try {
    const auto called = [&] {
      return state.stopping || !state.inbox.empty() || state.statistics.waiting > 0 ||
             state.releases_done < state.releases_asked;
    };
    auto last_broadcast = Replies::Clock::now();
    for (bool busy = true;; busy = state.step()) {
      std::unique_lock lock(state.mutex);
      if (!busy) state.woken.wait_for(lock, kIdleStepInterval, called);
      if (state.stopping) break;
      lock.unlock();
      const auto now = Replies::Clock::now();
      if (!busy && now - last_broadcast < kLongestIdle) continue;
      if (!busy) state.model.keep_followers();
      last_broadcast = now;
    }
  } catch (...) {
    state.close(std::make_exception_ptr(Error("the model failed, and the server is stopping; see its log")));
    throw;
  }
  state.close(std::make_exception_ptr(Error("the server is stopping")));
}

void Engine::stop() {
  const std::lock_guard lock(state_->mutex);
  state_->stopping = true;
  state_->woken.notify_one();
}

}  // namespace graft::infer
