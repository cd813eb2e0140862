#include "ops/cuda/trials.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/randperm.h>
#include <c10/core/AutogradState.h>

#include <cmath>

#include "base/random.h"
#include "ops/autograd.h"

namespace graft::ops::cuda {
namespace {

using Tensors = std::vector<Tensor>;

// Draws one trial's inputs and runs it on one backend. The same seed always draws the same inputs.
class Trial {
 public:
  Trial(const Backend& backend, at::ScalarType rounding, uint64_t seed)
      : backend(backend), rounding_(rounding), seed_(seed), generator_(at::detail::createCPUGenerator(seed)) {}

  // Each bit of the seed selects a variant of the trial, and bit 0 selects ragged sizes. The quick trials cover every
  // combination of bits 0 and 1.
  bool variant(int bit) const { return (seed_ >> bit & 1) != 0; }
  int64_t number(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(derive(seed_, draws_++) % (most - least + 1));
  }
  int64_t count(int64_t most) { return seed_ < kQuickTrials ? number(most / 8 + 2, most / 4 + 2) : number(1, most); }
  int64_t width(int64_t most) { return kernels::round_up(count(most), 8) + (variant(0) ? number(1, 7) : 0); }

  // Returns normally distributed f32 values, rounded so that the type under test holds them exactly.
  Tensor values(at::IntArrayRef shape, double deviation = 1, double mean = 0) {
    const Tensor drawn = at::randn(shape, generator_, at::kFloat) * deviation + mean;
    return drawn.to(rounding_).to(at::kFloat).to(backend.device());
  }
  Tensor activations(at::IntArrayRef shape, double deviation = 1, double mean = 0) {
    return values(shape, deviation, mean).to(backend.activations());
  }
  Tensor integers(int64_t end, int64_t count) {
    return at::randint(end, {count}, generator_, at::kLong).to(backend.device());
  }
  Tensor shuffled(int64_t count) { return at::randperm(count, generator_, at::kLong); }
  Weight weight(int64_t out, int64_t in) { return Weight::of(values({out, in}, 1 / std::sqrt(in)).to(rounding_)); }

  Tensor trained(const Tensor& tensor) { return leaves_.emplace_back(tensor.requires_grad_()); }
  Tensors trained_neighbours(int64_t count, std::array<int64_t, 2> shape, double deviation) {
    const Tensor all = values({count, shape[0], shape[1]}, deviation), gradients = values(all.sizes());
    Tensors matrices;
    for (int64_t i = 0; i < count; ++i) matrices.emplace_back(trained(data_of(all[i]))).mutable_grad() = gradients[i];
    return matrices;
  }
  // Runs the backward pass, and returns the output followed by the gradient of each tensor given to trained().
  Tensors differentiate(const Tensor& output) {
    output.backward(values(output.sizes()).to(output.dtype()));
    Tensors results = {output.detach()};
    for (const Tensor& leaf : leaves_) results.push_back(leaf.grad());
    return results;
  }

  const Backend& backend;

 private:
  at::ScalarType rounding_;
  uint64_t seed_;
  uint64_t draws_ = 0;
  at::Generator generator_;
  Tensors leaves_;
};

Tensors try_dequantize(Trial& trial) {
  const Weight weight = Backend().quantize_nf4(trial.weight(trial.count(90), trial.width(300)));
  const Tensor identity = at::ones({weight.in}, trial.backend.activations()).diag();
  return {trial.backend.linear(identity, {{weight}}), trial.backend.row_squares(weight)};
}

Tensors try_quantize(Trial& trial) {
  Weight weight = trial.weight(trial.count(60), trial.width(400));
  weight.values.view(-1).slice(0, 64, 128).zero_();
  const Weight quantized = trial.backend.quantize_nf4(Weight::of(weight.values, /*transposed=*/trial.variant(1)));
  return {quantized.values, quantized.scales};
}

Tensors try_linear(Trial& trial) {
  const int64_t tokens = trial.count(70), in = trial.width(130);
  const Tensor x = trial.trained(trial.activations({tokens, in}));
  const auto adapted = [&](const Weight& weight, double scale) {
    const int64_t rank = trial.width(16);
    return LinearPart{weight, trial.trained(trial.values({rank, in}, 1 / std::sqrt(in))),
                      trial.trained(trial.values({weight.out, rank}, 0.3)), scale};
  };
  const auto frozen = [&] { return trial.weight(trial.width(70), in); };
  const Tensor whole = trial.trained(trial.values({in, trial.width(70)}, 0.1));
  // An existing gradient stands for the optimiser's buffer, which the backward pass must add to.
  if (trial.variant(1)) whole.mutable_grad() = trial.values(whole.sizes());
  std::vector<LinearPart> parts = {adapted(frozen(), 0.7),
                                   {Weight::of(whole, /*transposed=*/true)},
                                   adapted(Backend().quantize_nf4(frozen()), 0.7),
                                   adapted(frozen(), 2),
                                   adapted(frozen(), 2),
                                   adapted(frozen(), 2)};
  parts[4].adapter_input = trial.trained(trial.activations({tokens, in}));
  // Two more parts, whose weights, factors and gradients lie end to end as they do in a run.
  const int64_t out = trial.width(40), rank = trial.width(8);
  const Tensors weights = trial.trained_neighbours(2, {out, in}, 1 / std::sqrt(in));
  const Tensors as = trial.trained_neighbours(2, {rank, in}, 1 / std::sqrt(in));
  const Tensors bs = trial.trained_neighbours(2, {out, rank}, 0.3);
  for (size_t i = 0; i < 2; ++i) parts.push_back({Weight::of(weights[i]), as[i], bs[i], 0.5});
  return trial.differentiate(trial.backend.linear(x, parts));
}

Tensors try_scale_shift(Trial& trial) {
  const int64_t width = trial.width(600);
  const Tensor x = trial.trained(trial.activations({trial.count(100), width}));
  const Tensor scale = trial.variant(2) ? Tensor() : trial.trained(trial.values({width}));
  const Tensor shift = trial.variant(1) && scale.defined() ? Tensor() : trial.trained(trial.values({width}));
  const Activation y = trial.backend.scale_shift(x, scale, shift);
  Tensors results = trial.differentiate(y.value);
  results.push_back(y.keep()());
  return results;
}

// This mirrors a schedule: the residual's gradient waits in an Inlet until the norm's backward pass takes it.
Tensors try_norm(Trial& trial) {
  const int64_t tokens = trial.count(40), width = trial.width(trial.variant(2) ? 200 : 5000);
  const Tensor a = trial.trained(trial.activations({tokens, width}, 2, 1));
  const Tensor b = trial.trained(trial.activations({tokens, width}));
  Norm norm{kernels::NormKind::kRms, trial.trained(trial.values({width})), {}, 0.1};
  if (trial.variant(1)) {
    norm.kind = kernels::NormKind::kLayer;
    norm.bias = trial.trained(trial.values({width}));
  }
  const Stream stream = trial.backend.add_norm(a, b, norm);
  Inlet inlet;
  const Tensor x = inlet.attach(data_of(stream.x), trial.backend);
  const Activation y = trial.backend.residual_norm(x, norm, {stream.normed, [&] { return inlet.take_gradient(); }});
  x.backward(trial.activations(x.sizes()), /*retain_graph=*/true);
  y.value.backward(trial.activations(x.sizes()));
  Tensors results = trial.differentiate(stream.x);
  results.insert(results.end(), {inlet.take_gradient(), y.value.detach(), y.keep()()});
  return results;
}

Heads draw_heads(Trial& trial, int64_t size) {
  const int64_t key_value_heads = trial.number(1, 3);
  return {key_value_heads * trial.number(1, 6), key_value_heads, size};
}

Tensors try_head_norm(Trial& trial) {
  const Heads heads = draw_heads(trial, trial.width(256));
  const Tensor qkv = trial.trained(trial.activations({trial.count(40), heads.packed_width()}));
  const Norm query{.gain = trial.trained(trial.values({heads.size})), .epsilon = 0.1};
  const Norm key{.gain = trial.trained(trial.values({heads.size})), .epsilon = 0.1};
  return trial.differentiate(trial.backend.head_norm(qkv, heads, query, key));
}

Tensors try_rope(Trial& trial) {
  const int64_t tokens = trial.count(40), rotated_width = 2 * trial.width(64);
  const Heads heads = draw_heads(trial, rotated_width + (trial.variant(1) ? trial.width(32) : 0));
  const Tensor qkv = trial.trained(trial.activations({tokens, heads.packed_width()}));
  return trial.differentiate(trial.backend.rope(qkv, heads, trial.values({tokens, rotated_width})));
}

Tensors try_activation(Trial& trial) {
  const bool gated = !trial.variant(2);
  const int64_t tokens = trial.count(40), width = trial.width(600);
  const Tensor x = trial.trained(trial.activations({tokens, gated ? 2 * width : width}, trial.variant(3) ? 40 : 2));
  const auto function = trial.variant(1) ? kernels::Nonlinearity::kGeluTanh : kernels::Nonlinearity::kSilu;
  const Activation y = trial.backend.activate(x, function, gated);
  Tensors results = trial.differentiate(y.value);
  results.push_back(y.keep()());
  return results;
}

Tensors try_dropout(Trial& trial) {
  const int64_t tokens = trial.count(40), width = trial.width(600);
  const Tensor x = trial.trained(trial.activations({tokens, width}));
  const Dropout dropout{0.3F, 0xfffffffe, trial.integers(int64_t{1} << 32, tokens), trial.number(0, 5000)};
  return trial.differentiate(trial.backend.dropout(x, dropout).value);
}

Attention draw_attention(Trial& trial, int64_t size) {
  return {.heads = draw_heads(trial, size),
          .scale = 1.5 / std::sqrt(size),
          .window = trial.variant(1) ? trial.number(2, trial.variant(2) ? 200 : 20) : 0};
}

// Flash attention has kernels of its own for each head size, so the quick trials take the usual ones.
std::pair<Attention, Tensor> draw_attention_and_qkv(Trial& trial) {
  const int64_t usual_size = trial.variant(0) ? (trial.variant(1) ? 256 : 64) : 128;
  Attention attention = draw_attention(trial, trial.variant(2) ? trial.width(248) : usual_size);
  int64_t tokens = 0;
  for (const int64_t length : {trial.count(200), int64_t{1}, trial.count(60)})
    attention.segments.push_back({std::exchange(tokens, tokens + length), length});
  return {attention, trial.trained(trial.activations({tokens, attention.heads.packed_width()}))};
}

Tensors try_attention(Trial& trial) {
  auto [attention, qkv] = draw_attention_and_qkv(trial);
  if (trial.variant(1) && !trial.variant(0))
    attention.sinks = trial.trained(trial.values({attention.heads.query}, 1, 2));
  return trial.differentiate(trial.backend.attention(qkv, attention, {}));
}

Tensors try_rotary_attention(Trial& trial) {
  const auto [attention, qkv] = draw_attention_and_qkv(trial);
  const int64_t size = attention.heads.size;
  const Tensor angles = trial.values({qkv.size(0), trial.variant(0) ? trial.number(1, size / 2) : size / 2}, 3);
  Rotation rotation{at::cat({angles.cos(), angles.sin()}, 1)};
  if (!trial.variant(1)) {
    for (std::optional<Norm>* norm : {&rotation.query_norm, &rotation.key_norm})
      *norm = Norm{.gain = trial.values({size}, 0.2, 0.7), .epsilon = 0.1};
  }
  return trial.differentiate(trial.backend.rotary_attention(qkv, rotation, attention));
}

// One expert has no rows. The weights are trained neighbours, or else frozen ones that lie apart.
Tensors try_experts(Trial& trial) {
  constexpr int64_t kExperts = 4, kRank = 8;
  const int64_t in = 8 * trial.count(16), out = 8 * trial.count(8);
  const Tensor ends = at::tensor({trial.count(40), int64_t{0}, int64_t{1}, trial.count(20)}).cumsum(0);
  const Tensor x = trial.trained(trial.activations({ends[-1].item<int64_t>(), in}));
  GroupedLinear layer{ends.to(trial.backend.device(), at::kInt)};
  const Tensors trained =
      trial.variant(0) ? Tensors() : trial.trained_neighbours(2 * kExperts, {out, in}, 1 / std::sqrt(in));
  for (int64_t i = 0; i < 2 * kExperts; ++i) {
    if (i % 2 == 0) layer.weights.emplace_back();
    layer.weights.back().push_back(trained.empty() ? Backend().quantize_nf4(trial.weight(out, in))
                                                   : Weight::of(trained[i]));
  }
  if (trial.variant(1)) {
    layer.a = trial.trained(trial.values({kExperts * kRank, in}, 1 / std::sqrt(in)));
    layer.b = trial.trained(trial.values({2 * out, kRank * kExperts}, 0.3));
    layer.scale = 0.7;
  }
  return trial.differentiate(trial.backend.grouped_linear(x, layer));
}

Tensors try_head_loss(Trial& trial) {
  const int64_t tokens = trial.count(24), hidden = trial.width(40),
                vocabulary = trial.width(trial.variant(2) ? 9000 : 900);
  const Tensor x = trial.trained(trial.activations({tokens, hidden}));
  const Weight head = Weight::of(trial.trained(trial.values({vocabulary, hidden}, 1 / std::sqrt(hidden))));
  const Tensor labels = trial.integers(vocabulary, tokens);
  const HeadLoss loss{.cap = trial.variant(1) ? 2.0 : 0.0,
                      .weights = trial.variant(1) ? trial.values({tokens}, 1) : Tensor()};
  return trial.differentiate(trial.backend.head_loss(x, head, labels, loss).sum);
}

Tensors try_adamw(Trial& trial) {
  const Tensor all = trial.values({4, trial.width(9000)});
  all[3].abs_();
  const Tensor gradients = all[1].clone();
  kernels::AdamWStep step{
      .lr = 0.3, .weight_decay = 0.1, .step = 1, .gradient_scale = 0.5, .beta2 = 0.9, .epsilon = 0.01};
  for (const Tensor& scale : {Tensor(), all.new_full({1}, NAN), all.new_full({1}, 0.7)}) {
    all[1].add_(gradients);
    trial.backend.adamw(step, {all[0], all[1], all[2], all[3], scale});
    ++step.step;
  }
  return all.unbind();
}

Tensors try_sum_of_squares(Trial& trial) {
  return {trial.backend.sum_of_squares(trial.values({trial.width(60000)}) * 1e25)};
}

// The unused rows of the cache hold NaN, so that a kernel which reads one fails.
Tensors try_paged_attention(Trial& trial) {
  using kernels::kPageTokens;
  // The long variant exceeds both DecodeAttention::kMostSplits and the queries that one launch takes.
  const bool long_rows = trial.variant(3);
  Attention attention = draw_attention(trial, trial.width(long_rows ? 8 : 248));
  attention.cap = trial.variant(2) ? 2 : 0;
  // One trial in eight has sinks, and another has latent attention's keys. Those take the batched path.
  if (trial.variant(0) && trial.variant(2)) {
    attention.values_are_keys = trial.variant(3);
    if (!attention.values_are_keys) attention.sinks = trial.values({attention.heads.query}, 1, 2);
  }
  const std::array<std::pair<int64_t, int64_t>, 4> earlier_and_own = {
      {{trial.number(130, 160) * (long_rows ? 16 : 1), 1},
       {trial.count(40), trial.count(16)},
       {0, 1},
       {0, long_rows ? 270 : 3}}};
  int64_t pages = 0, tokens = 0;
  for (const auto& [earlier, length] : earlier_and_own) {
    attention.segments.push_back({std::exchange(tokens, tokens + length), length, pages, earlier});
    pages += kernels::ceil_div(earlier + length, kPageTokens);
  }
  const Tensor table = trial.shuffled(pages);
  const Tensor rows = (table.unsqueeze(1) * kPageTokens + at::arange(kPageTokens)).flatten().to(trial.backend.device());
  const int64_t width = (attention.values_are_keys ? 1 : 2) * attention.heads.key_width();
  const Tensor cache = trial.activations({pages * kPageTokens, width}).fill_(NAN);
  Tensors own_rows;
  for (const Segment& segment : attention.segments) {
    const Tensor held = rows.slice(0, segment.earlier_begin * kPageTokens);
    cache.index_copy_(0, held.narrow(0, 0, segment.earlier_length), trial.activations({segment.earlier_length, width}));
    own_rows.push_back(held.narrow(0, segment.earlier_length, segment.length));
  }
  const Tensor qkv = trial.activations({tokens, attention.heads.query_width() + width});
  const Tensor out = trial.backend.paged_attention(qkv, attention, cache, {at::cat(own_rows), table.to(rows.device())});
  // The first token is compared separately, since it averages many values and so is far smaller than the others.
  Tensors results = out.split_with_sizes({1, tokens - 1});
  results.push_back(cache.nan_to_num());
  return results;
}

Tensors try_adapters(Trial& trial) {
  constexpr int64_t kRank = 24, kOffsets = 500;
  const int64_t in = trial.width(600), half = trial.width(trial.variant(2) ? 40 : 700) + 8;
  const int64_t step = trial.variant(0) ? 1 : 8;
  const Tensor values = trial.values({kOffsets * step + kRank * std::max(in, half)}, 1 / std::sqrt(in));
  const auto offset = [&](bool present) { return present ? trial.number(0, kOffsets) * step : -1; };
  // 45 runs of two patches are more jobs than one launch takes.
  std::vector<std::array<kernels::Patch, 2>> patches(trial.variant(2) ? 45 : 3);
  std::vector<PatchedRows> runs;
  int64_t rows = 0;
  for (auto& pair : patches) {
    for (int64_t i = 0; i < 2; ++i) {
      const Range rank{kRank * i, trial.number(1, kRank)}, outputs{half * i, half};
      const size_t job = 2 * runs.size() + i;
      pair[i] = {.a = offset(job % 5 != 3),
                 .b = offset(job % 5 != 3),
                 .gain = offset(job % 3 == 0),
                 .bias = offset(job % 4 < 2),
                 .shrunk = {rank.first, trial.number(1, rank.count)},
                 .rank = rank,
                 .expanded = {outputs.first + step, half - step},
                 .outputs = outputs};
    }
    runs.push_back({{rows + trial.number(0, 2), trial.number(1, runs.size() == 1 ? 11 : 3)}, &values, pair});
    rows = runs.back().rows.end();
  }
  const Tensor u = trial.backend.shrink(trial.activations({rows, in}), runs, 2 * kRank);
  const Tensor expanded = trial.activations({rows, 2 * half}, 0.1);
  const Tensor rescaled = expanded.clone();
  trial.backend.expand(u, runs, expanded);
  trial.backend.rescale(runs, rescaled);
  return {u, expanded, rescaled};
}

struct Subject {
  const char* name;
  Tensors (*run)(Trial&);
  // How many worst-case roundings to the activations' type a result may go through. -1 demands an exact result.
  int roundings;
};

// The entries are in the order of the enum Operation.
constexpr std::array<Subject, kOperations> kSubjects = {{{"NF4 dequantisation", try_dequantize, 1},
                                                         {"NF4 quantisation", try_quantize, -1},
                                                         {"linear layer", try_linear, 5},
                                                         {"scale and shift", try_scale_shift, 1},
                                                         {"norm with residual", try_norm, 4},
                                                         {"norm of heads", try_head_norm, 1},
                                                         {"RoPE", try_rope, 1},
                                                         {"activation", try_activation, 1},
                                                         {"dropout", try_dropout, 1},
                                                         {"flash attention", try_attention, 5},
                                                         {"attention with RoPE", try_rotary_attention, 5},
                                                         {"experts", try_experts, 5},
                                                         {"cross-entropy", try_head_loss, 4},
                                                         {"AdamW", try_adamw, 0},
                                                         {"gradient norm", try_sum_of_squares, 0},
                                                         {"paged attention", try_paged_attention, 3},
                                                         {"served adapters", try_adapters, 1}}};

double tolerance_of(const Subject& subject, at::ScalarType type) {
  // This allows for the order of summation and the GPU's approximate exponential.
  constexpr double kF32Error = 2e-5;
  const double rounding = type == at::kBFloat16 ? 0x1p-8 : type == at::kHalf ? 0x1p-11 : 0;
  return subject.roundings < 0 ? 0 : kF32Error + subject.roundings * rounding;
}

// Returns the largest difference divided by the largest expected magnitude, or infinity for a wrong shape or a NaN.
double error_of(const Tensor& actual, const Tensor& expected) {
  if (!actual.defined() || actual.sizes() != expected.sizes()) return INFINITY;
  const Tensor truth = expected.cpu().to(at::kDouble);
  const auto difference = (actual.cpu().to(at::kDouble) - truth).abs().max().item<double>();
  return difference == 0 ? 0 : std::isnan(difference) ? INFINITY : difference / truth.abs().max().item<double>();
}

}  // namespace

const char* name_of(Operation operation) { return kSubjects.at(static_cast<size_t>(operation)).name; }

Check run_trial(const Backend& backend, Operation operation, uint64_t seed) {
  const Subject& subject = kSubjects.at(static_cast<size_t>(operation));
  const at::ScalarType type = backend.activations().dtype().toScalarType();
  const at::AutoGradMode with_graphs(true);
  // The schedule runs autograd on the calling thread, so the trials do too.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const auto results_of = [&](const Backend& each) {
    Trial trial(each, type, seed);
    return subject.run(trial);
  };
  // An error in the reference is not caught: it means that the device is lost, and there is nothing to fall back on.
  const Tensors expected = results_of(Backend(backend.activations().dtype(at::kFloat)));
  Check check{subject.name, 0, tolerance_of(subject, type)};
  try {
    const Tensors actual = results_of(backend);
    for (size_t i = 0; i < expected.size(); ++i)
      check.error = std::max(check.error, error_of(actual.at(i), expected[i]));
    if (check.error > check.tolerance)
      check.failure = fmt::format("it differs from the reference implementation by {:.1e}, and {:.1e} is allowed",
                                  check.error, check.tolerance);
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    check.failure = fmt::format("it failed: {}", text.substr(0, text.find('\n')));
  }
  return check;
}

}  // namespace graft::ops::cuda
