#include "infer/generator.h"

#include <algorithm>

#include "base/random.h"

namespace graft::infer {
namespace {

constexpr int64_t kMostBatchTokens = 512;  // Long prompts go in over several passes.

struct Sequence {
  const Request* request;
  Reply* reply;
  std::vector<int32_t> tokens;  // The prompt and the reply.
  int64_t most_tokens;
  int64_t cache_begin;
  int64_t cached = 0;
};

int32_t sample(const Tensor& logits, double temperature, uint64_t key) {
  if (!logits.isfinite().all().item<bool>()) throw Error("the model's output is not finite; check its weights");
  if (temperature == 0) return logits.argmax().item<int32_t>();
  const Tensor cumulative = (logits.to(at::kDouble) / temperature).softmax(0).cumsum(0);
  return cumulative.le(cumulative[-1] * uniform(key)).sum().item<int32_t>();
}

// Takes as many tokens that aren't yet cached as fit. `ready` gets the sequences that then have a prediction.
model::Batch next_batch(std::vector<Sequence>& sequences, std::vector<Sequence*>& ready) {
  std::vector<int64_t> ids, positions, row_lengths, cache_rows, outputs;
  model::Batch batch;
  for (Sequence& sequence : sequences) {
    const int64_t length = std::min(std::ssize(sequence.tokens) - sequence.cached, kMostBatchTokens - std::ssize(ids));
    if (length == 0) break;
    batch.segments.push_back({std::ssize(ids), length, sequence.cache_begin, sequence.cached});
    for (int64_t i = 0; i < length; ++i, ++sequence.cached) {
      ids.push_back(sequence.tokens[sequence.cached]);
      positions.push_back(sequence.cached);
      row_lengths.push_back(std::ssize(sequence.tokens));
      cache_rows.push_back(sequence.cache_begin + sequence.cached);
    }
    if (sequence.cached < std::ssize(sequence.tokens)) continue;
    outputs.push_back(std::ssize(ids) - 1);
    ready.push_back(&sequence);
  }
  batch.ids = at::tensor(ids);
  batch.positions = at::tensor(positions);
  batch.row_lengths = at::tensor(row_lengths);
  batch.cache_rows = at::tensor(cache_rows);
  batch.outputs = at::tensor(outputs);
  return batch;
}

}  // namespace

std::vector<Reply> generate(const model::Schedule& schedule, std::span<const Request> requests,
                            std::span<const int32_t> stop_tokens) {
  const model::Config& config = schedule.decoder.config;
  std::vector<Reply> replies(requests.size());
  std::vector<Sequence> sequences;
  int64_t cache_rows = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    const std::vector<int32_t>& prompt = requests[i].prompt;
    const int64_t room = config.max_positions - std::ssize(prompt);
    if (prompt.empty()) throw InputError("the prompt is empty");
    if (room <= 0)
      throw InputError("the prompt has {} tokens, which leaves none of the model's {} for a reply", prompt.size(),
                       config.max_positions);
    if (const int32_t largest = std::ranges::max(prompt); largest >= config.vocabulary) {
      throw InputError("the prompt has token {}, but the model has only {}", largest, config.vocabulary);
    }
    sequences.push_back(
        {&requests[i], &replies[i], prompt, std::ssize(prompt) + std::min(room, requests[i].max_tokens), cache_rows});
    cache_rows += sequences.back().most_tokens;
  }
  const std::vector<Tensor> cache =
      at::empty({config.blocks, cache_rows, 2 * config.heads.key_width()}, at::kFloat).unbind();

  while (!sequences.empty()) {
    std::vector<Sequence*> ready;
    model::Batch batch = next_batch(sequences, ready);
    batch.cache = cache;
    const Tensor logits = schedule.logits(batch);
    for (int64_t i = 0; i < std::ssize(ready); ++i) {
      const Request& request = *ready[i]->request;
      Reply& reply = *ready[i]->reply;
      const int32_t token = sample(logits[i], request.temperature, derive(request.seed, reply.tokens.size()));
      reply.stopped = std::ranges::find(stop_tokens, token) != stop_tokens.end();
      if (reply.stopped) continue;
      ready[i]->tokens.push_back(token);
      // Past the original context, longrope turns every token differently, so the cached keys are stale.
      if (config.rope && config.rope->depends_on_length() && ready[i]->cached == config.rope->original_positions)
        ready[i]->cached = 0;
      reply.tokens.push_back(token);
      if (request.on_token) request.on_token(reply.tokens);
    }
    std::erase_if(sequences, [](const Sequence& each) {
      return each.reply->stopped || std::ssize(each.tokens) >= each.most_tokens;
    });
  }
  return replies;
}

}  // namespace graft::infer
