#include "export/fidelity.h"

#include "base/random.h"
#include "ops/cpu/backend.h"
#include "train/evaluation.h"

namespace graft::exporting {
namespace {

constexpr double kLostFraction = 0.02;  // An export may lose at most this fraction of the adapter's gain.
// Rounding a whole model to 16 bits moves the loss of a few rows by up to about this much, either way, whatever was
// trained. So a smaller difference doesn't show that an update was dropped, and a gain must be above it to be measured.
constexpr double kRoundingNoise = 0.01;
constexpr double kLeastGain = 2 * kRoundingNoise;
constexpr int64_t kGeneratedTokens = 32;

bool is_tolerable(double lost, double gain) { return lost <= std::max(kLostFraction * gain, kRoundingNoise); }

// Computes a replica's deferred weights for each product, and releases the pages of mapped weights after it.
class StreamingBackend final : public ops::CpuBackend {
 public:
  StreamingBackend(const Replica& replica, const std::function<void()>& poll)
      : CpuBackend(ops::Precision::kFp32), replica_(replica), poll_(poll) {}

  Tensor linear(const ops::Activation& x, const std::vector<ops::LinearPart>& parts) const override {
    poll_();
    std::vector<ops::LinearPart> ready = parts;
    for (ops::LinearPart& part : ready) {
      const auto deferred = replica_.deferred.find(part.weight.values.const_data_ptr());
      if (deferred != replica_.deferred.end()) part.weight.values = deferred->second();
    }
    Tensor product = CpuBackend::linear(x, ready);
    for (const ops::LinearPart& part : parts) formats::release_pages(part.weight.values);
    return product;
  }

  // The reference implementation calls `linear` for one expert at a time.
  Tensor grouped_linear(const ops::Activation& x, const ops::GroupedLinear& layer) const override {
    return Backend::grouped_linear(x, layer);  // NOLINT(bugprone-parent-virtual-call)
  }

  // Only the head calls project(), and its weight is never deferred.
  Tensor project(const Tensor& x, std::span<const ops::Weight* const> weights) const override {
    poll_();
    Tensor product = CpuBackend::project(x, weights);
    for (const ops::Weight* weight : weights) formats::release_pages(weight->values);
    return product;
  }

  ops::TokenLosses head_loss(const Tensor& x, const ops::Weight& head, const Tensor& labels,
                             const ops::HeadLoss& loss) const override {
    ops::TokenLosses losses = CpuBackend::head_loss(x, head, labels, loss);
    formats::release_pages(head.values);
    return losses;
  }

 private:
  const Replica& replica_;
  const std::function<void()>& poll_;
};

// The logits that predict `ids` from the position `first` on.
Tensor predicting_logits(const Replica& replica, const ops::Backend& backend, const std::vector<int32_t>& ids,
                         int64_t first) {
  data::Example example;
  example.ids = example.labels = ids;
  std::fill_n(example.labels.begin(), first, data::kIgnored);
  const parallel::Group group;
  const model::Packing packing = replica.decoder.packing(replica.adapter, example.size(), /*training=*/false);
  return model::Schedule{replica.decoder, backend, group}.logits(model::make_batches({{&example}}, packing)[0])[0];
}

// Appends `count` tokens, sampled with a fixed seed. It recomputes the whole text for each token. The serving engine
// has a KV cache, but reads all of the weights into memory.
void sample_tokens(const Replica& replica, const ops::Backend& backend, int64_t count, std::vector<int32_t>& ids) {
  for (int64_t step = 0; step < count; ++step) {
    ids.push_back(0);
    const Tensor logits = predicting_logits(replica, backend, ids, std::ssize(ids) - 1)[0];
    const auto below = logits.softmax(0).cumsum(0).lt(uniform(derive(0, step))).sum().item<int64_t>();
    ids.back() = static_cast<int32_t>(std::min(below, logits.size(0) - 1));
  }
}

double mean_divergence(const Tensor& logits, const Tensor& other_logits) {
  const Tensor log_p = logits.to(at::kDouble).log_softmax(1);
  const Tensor log_q = other_logits.to(at::kDouble).log_softmax(1);
  return std::max((log_p.exp() * (log_p - log_q)).sum(1).mean().item<double>(), 0.0);
}

}  // namespace

std::optional<double> Losses::gain() const {
  if (base && *base - run >= kLeastGain) return *base - run;
  return std::nullopt;
}

bool Losses::keeps_gain() const { return is_tolerable(exported - run, *gain()); }

bool Drift::keeps_gain() const { return !base_divergence || is_tolerable(divergence, *base_divergence); }

Comparison::Comparison(const Source& source, Replica exported, std::function<void()> poll)
    : run_{source.decoder, source.adapter}, exported_(std::move(exported)), poll_(std::move(poll)) {
  if (source.peft != nullptr) base_ = untuned_replica(source);
}

Losses Comparison::losses(const std::vector<data::Example>& rows) const {
  const at::NoGradGuard no_grad;
  int64_t tokens = 0;
  for (const data::Example& row : rows) tokens += row.size();
  const auto evaluate = [&](const Replica& replica) {
    const StreamingBackend backend(replica, poll_);
    const parallel::Group group;
    return train::evaluate({replica.decoder, backend, group}, rows,
                           replica.decoder.packing(replica.adapter, tokens, /*training=*/false));
  };
  const train::Evaluation run_evaluation = evaluate(run_);
  return {.rows = std::ssize(rows),
          .trained_tokens = run_evaluation.trained_tokens,
          .base = base_ ? std::optional(evaluate(*base_).loss) : std::nullopt,
          .run = run_evaluation.loss,
          .exported = evaluate(exported_).loss};
}

Drift Comparison::drift(const std::vector<int32_t>& prompt) const {
  const at::NoGradGuard no_grad;
  const int64_t positions = run_.decoder.config.max_positions;
  const int64_t count = std::min(kGeneratedTokens, positions / 2);
  std::vector<int32_t> ids(prompt.end() - std::min(std::ssize(prompt), positions - count), prompt.end());
  sample_tokens(run_, StreamingBackend(run_, poll_), count, ids);
  const auto logits_of = [&](const Replica& replica) {
    return predicting_logits(replica, StreamingBackend(replica, poll_), ids, std::ssize(ids) - count);
  };
  const Tensor before = logits_of(run_);
  const Tensor after = logits_of(exported_);
  const Tensor difference = (after - before).abs();
  return {.tokens = before.size(0),
          .changed_tokens = (after.argmax(1) != before.argmax(1)).sum().item<int64_t>(),
          .largest = difference.max().item<double>(),
          .mean = difference.mean().item<double>(),
          .divergence = mean_divergence(before, after),
          .base_divergence = base_ ? std::optional(mean_divergence(before, logits_of(*base_))) : std::nullopt};
}

}  // namespace graft::exporting
