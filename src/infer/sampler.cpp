#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/random.h"

namespace graft::infer {
namespace {

constexpr double kGreedyBelow = 1e-5;  // As in vLLM.
constexpr float kNever = -std::numeric_limits<float>::infinity();

std::span<float> values_of(const Tensor& row) { return {row.data_ptr<float>(), static_cast<size_t>(row.numel())}; }

void adjust(std::span<float> logits, const Request& request, std::span<const int32_t> tokens) {
  const Sampling& sampling = request.sampling;
  const auto reply = tokens.subspan(request.prompt.size());
  for (const auto& [id, bias] : sampling.logit_bias) logits[id] += bias;
  if (sampling.repetition_penalty != 1) {
    const auto penalty = static_cast<float>(sampling.repetition_penalty);
    std::vector<bool> seen(logits.size());
    for (const int32_t id : tokens) {
      if (!seen[id]) logits[id] = logits[id] > 0 ? logits[id] / penalty : logits[id] * penalty;
      seen[id] = true;
    }
  }
  if (sampling.presence_penalty != 0 || sampling.frequency_penalty != 0) {
    std::vector<bool> seen(logits.size());
    for (const int32_t id : reply) {
      logits[id] -= static_cast<float>(sampling.frequency_penalty + (seen[id] ? 0 : sampling.presence_penalty));
      seen[id] = true;
    }
  }
  if (std::ssize(reply) >= request.min_tokens) return;
  for (const int32_t id : request.stop_tokens) {
    if (id >= 0 && id < std::ssize(logits)) logits[id] = kNever;
  }
}

double sum_from(std::span<const float> weights, float least) {
  double sum = 0;
  for (const float weight : weights) sum += weight >= least ? weight : 0;
  return sum;
}

// The smallest weight that min_p, top_k and top_p leave. The largest is 1.
float least_kept(const Tensor& row, const Sampling& sampling) {
  const std::span<const float> weights = values_of(row);
  auto least = static_cast<float>(sampling.min_p);
  if (sampling.top_k > 0 && sampling.top_k < row.numel())
    least = std::max(least, values_of(std::get<0>(row.topk(sampling.top_k))).back());
  if (sampling.top_p >= 1) return least;
  // Weights below this can't add up to what top_p leaves out, so only those above it need sorting.
  const double total = sum_from(weights, least);
  const auto floor = static_cast<float>((1 - sampling.top_p) * total / static_cast<double>(weights.size()));
  std::vector<float> heap;
  std::ranges::copy_if(weights, std::back_inserter(heap), [&](float w) { return w >= std::max(least, floor); });
  std::ranges::make_heap(heap);
  for (double sum = 0; !heap.empty(); heap.pop_back()) {
    std::ranges::pop_heap(heap);
    least = heap.back();
    sum += least;
    if (sum >= sampling.top_p * total) break;
  }
  return least;
}

// The log-probability is that of the draw.
Scored choose(const Tensor& logits, const Sampling& sampling, uint64_t key) {
  const auto peak = logits.amax().item<float>();  // NaN if any is.
  if (!std::isfinite(peak)) throw Error("the model's output is not finite; check its weights");
  const std::span<const float> values = values_of(logits);
  const auto likeliest = static_cast<int32_t>(std::ranges::find(values, peak) - values.begin());
  if (sampling.temperature < kGreedyBelow) return {likeliest};

  logits.sub_(peak).div_(sampling.temperature).exp_();
  const float least = least_kept(logits, sampling);
  const double total = sum_from(values, least);
  const auto drawn = [&](int32_t id) { return Scored{id, static_cast<float>(std::log(values[id] / total))}; };
  double left = total * static_cast<double>(key >> 11) * 0x1p-53;
  for (int32_t id = 0; id < std::ssize(values); ++id) {
    if (values[id] >= least) left -= values[id];
    if (left < 0) return drawn(id);
  }
  return drawn(likeliest);  // Rounding left a sliver.
}

bool is_stop(const Request& request, int32_t id) { return std::ranges::count(request.stop_tokens, id) > 0; }

void apply_mask(TokenMask& mask, std::span<float> logits, const Request& request) {
  std::map<int32_t, float> stops;
  for (const int32_t id : request.stop_tokens) {
    if (id >= 0 && id < std::ssize(logits)) stops[id] = mask.is_complete() ? logits[id] : kNever;
  }
  mask.apply(logits);
  for (const auto& [id, logit] : stops) logits[id] = logit;
  if (std::ranges::all_of(logits, [](float logit) { return logit == kNever; }))
    throw InputError("the constraint needs text that none of this model's tokens can write");
}

// Masking a whole vocabulary is slow, and a model usually keeps to a constraint by itself. So a token is first drawn
// without the mask, and again with it only if that one isn't allowed. The two draws together have exactly the masked
// distribution, unless the distribution is truncated, which must follow the mask.
Scored choose_allowed(const Tensor& logits, const Request& request, uint64_t key, TokenMask& mask) {
  const Sampling& sampling = request.sampling;
  if (sampling.temperature < kGreedyBelow || (sampling.top_k == 0 && sampling.top_p >= 1 && sampling.min_p == 0)) {
    const Scored drawn = choose(sampling.temperature < kGreedyBelow ? logits : logits.clone(), sampling, key);
    if (is_stop(request, drawn.id) ? mask.is_complete() : mask.allows(drawn.id)) return drawn;
  }
  apply_mask(mask, values_of(logits), request);
  return choose(logits, sampling, derive(key, 1));
}

Token scored_by(const Tensor& logprobs, int32_t id, int64_t likeliest) {
  Token token{.chosen = {id, values_of(logprobs)[id]}};
  const auto [values, ids] = logprobs.topk(std::min(likeliest, logprobs.numel()));
  token.likeliest.reserve(ids.numel());
  for (int64_t i = 0; i < ids.numel(); ++i)
    token.likeliest.push_back({static_cast<int32_t>(ids.data_ptr<int64_t>()[i]), values_of(values)[i]});
  return token;
}

}  // namespace

Token sample(const Tensor& logits, const Request& request, std::span<const int32_t> tokens, TokenMask* mask) {
  const Tensor logprobs = request.logprobs ? logits.log_softmax(0) : Tensor();
  adjust(values_of(logits), request, tokens);
  const size_t place = tokens.size() - request.prompt.size();
  const uint64_t key = derive(request.sampling.seed, place);
  if (mask != nullptr && place == 0) mask->start(choose(logits, {}, key).id);
  const Scored drawn =
      mask != nullptr ? choose_allowed(logits, request, key, *mask) : choose(logits, request.sampling, key);
  if (mask != nullptr && !is_stop(request, drawn.id)) mask->advance(drawn.id);
  Token token = request.logprobs ? scored_by(logprobs, drawn.id, *request.logprobs) : Token{.chosen = {drawn.id}};
  token.sampled_logprob = drawn.logprob;
  return token;
}

Token score(const Tensor& logits, int32_t id, int64_t likeliest) {
  return scored_by(logits.log_softmax(0), id, likeliest);
}

}  // namespace graft::infer
