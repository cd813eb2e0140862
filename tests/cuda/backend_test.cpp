// The CUDA backend against the reference implementations: over the emulated grid, and on the GPU too where there is
// one.
#include <gmock/gmock.h>

#include <cstdlib>

#include "kernels/cuda/grid_emulated.h"
#include "ops/cuda/trials.h"
#include "support/tensors.h"

namespace graft::ops::cuda {
namespace {

using ::testing::HasSubstr;
using testing::is_close;
using testing::random;

constexpr uint64_t kSeeds = 16;  // Every variant of every trial.

std::vector<bool> emulated_and_real() {
  const char* device = std::getenv("GRAFT_DEVICE");
  if (gpus().empty() && (device == nullptr || std::string_view(device) != "cuda")) return {false};
  return {false, true};
}

std::shared_ptr<Platform> platform_for(bool real) {
  if (!real) return emulated_platform();
  [[maybe_unused]] const at::Device gpu = select_gpu(0);  // Throws in a build without CUDA.
#ifdef GRAFT_CUDA
  return gpu_platform(gpu);
#else
  return nullptr;
#endif
}

class CudaKernels : public ::testing::TestWithParam<std::tuple<bool, at::ScalarType>> {
 protected:
  CudaKernels() { at::manual_seed(0); }

  Tensor on_device(const Tensor& tensor) const { return tensor.to(backend.device()); }
  Tensor activations(at::IntArrayRef shape) const { return random(shape).to(backend.activations()); }
  ::testing::AssertionResult agree(const Tensor& actual, const Tensor& expected) const {
    const double tolerance = type == at::kFloat ? 2e-5 : type == at::kHalf ? 2e-3 : 1.6e-2;  // Four roundings.
    return is_close(actual.to(at::kFloat), expected.to(at::kFloat), tolerance);
  }

  const bool real = std::get<0>(GetParam());
  const at::ScalarType type = std::get<1>(GetParam());
  const std::shared_ptr<Platform> platform = platform_for(real);
  const CudaBackend backend{platform, type, kTrialScratch};
  const Backend reference{backend.activations().dtype(at::kFloat)};
};

INSTANTIATE_TEST_SUITE_P(Cuda, CudaKernels,
                         ::testing::Combine(::testing::ValuesIn(emulated_and_real()),
                                            ::testing::Values(at::kFloat, at::kBFloat16, at::kHalf)),
                         [](const auto& each) {
                           return std::string(std::get<0>(each.param) ? "Gpu" : "Emulated") +
                                  c10::toString(std::get<1>(each.param));
                         });

TEST_P(CudaKernels, MatchTheReferenceOnPackedAndRaggedSizes) {
  for (size_t operation = 0; operation < kOperations; ++operation) {
    for (uint64_t seed = 0; seed < (real ? 4 * kSeeds : kSeeds); ++seed) {
      const Check check = run_trial(backend, static_cast<Operation>(operation), seed);
      EXPECT_TRUE(check.passed()) << check.name << ", seed " << seed << ": " << check.failure;
    }
  }
}

// Qwen3's vocabulary. Only a GPU has time for a real batch and width as well.
TEST_P(CudaKernels, TheLossHoldsAtAModelsSize) {
  constexpr int64_t kVocabulary = 151936;
  const int64_t tokens = real ? 2048 : 2, hidden = real ? 512 : 8;
  const Tensor x = activations({tokens, hidden});
  const Weight head = Weight::of(activations({kVocabulary, hidden}) / std::sqrt(hidden));
  const Tensor labels = on_device(at::randint(kVocabulary, {tokens}, at::kLong));
  const auto loss_and_gradient = [&](const Backend& each) {
    const Tensor own = x.to(each.activations()).clone().requires_grad_();
    const Tensor loss = each.head_loss(own, head, labels, {}).sum;
    loss.backward();
    return std::pair(loss, own.grad());
  };
  const auto actual = loss_and_gradient(CudaBackend(platform, type));
  const auto expected = loss_and_gradient(reference);
  EXPECT_TRUE(is_close(actual.first, expected.first, 1e-3));
  EXPECT_TRUE(agree(actual.second, expected.second));
}

TEST_P(CudaKernels, TakeVectorsAtAnyAddress) {
  const Tensor flat = on_device(random({1 + 4 * 64})).slice(0, 1).view({4, 64});  // As in the optimiser's buffer.
  const Tensor x = activations({5, 64});
  const Norm norm{kernels::NormKind::kLayer, flat[0], flat[1], 1e-5};
  EXPECT_TRUE(agree(backend.norm(x, norm).value, reference.norm(x, norm).value));
  EXPECT_TRUE(agree(backend.scale_shift(x, flat[0], flat[1]).value, reference.scale_shift(x, flat[0], flat[1]).value));
  EXPECT_TRUE(agree(backend.sum_of_squares(flat[0]), reference.sum_of_squares(flat[0])));
  const Tensor expected = flat.abs_().clone();
  backend.adamw({.lr = 0.3}, {flat[0], flat[1], flat[2], flat[3]});
  reference.adamw({.lr = 0.3}, {expected[0], expected[1], expected[2], expected[3]});
  EXPECT_TRUE(is_close(flat, expected, 1e-6));
}

// The last stage has no rows when a batch has no target.
TEST_P(CudaKernels, TakeABatchOfNoRows) {
  const Tensor x = activations({0, 16}).requires_grad_();
  const Tensor gain = on_device(random({16})).requires_grad_();
  const Tensor a = on_device(random({8, 16})).requires_grad_();
  const Weight weight = Weight::of(activations({32, 16}));
  const Tensor wide = backend.linear(backend.norm(x, {.gain = gain}), {{weight, a, on_device(random({32, 8}))}});
  const Tensor y = backend.activate(wide, kernels::Nonlinearity::kSilu, true).value;
  const Tensor loss = backend.head_loss(y, weight, on_device(at::zeros({0}, at::kLong)), {}).sum;
  loss.backward();
  for (const Tensor& result : {loss, gain.grad(), a.grad()}) EXPECT_EQ(result.abs().sum().item<double>(), 0);
}

TEST_P(CudaKernels, TheNormTakesTheResidualGradientOnce) {
  const Tensor x = activations({3, 40}).requires_grad_();
  Tensor waiting = activations({3, 40});
  const Norm norm{.gain = on_device(random({40}))};
  backend.residual_norm(x, norm, {.take_gradient = [&] { return waiting; }}).value.backward(waiting * 0);
  EXPECT_TRUE(x.grad().equal(waiting));
}

TEST_P(CudaKernels, ALinearLayerHandsOverPiecesAndPutsOffItsWeightsGradient) {
  const Tensor x = activations({9, 24});
  const Tensor values = activations({100, 24}).to(at::kFloat).requires_grad_();
  values.mutable_grad() = on_device(at::zeros({100, 24}));
  std::vector<std::function<void()>> later;
  const LinearOverlap overlap{.pieces = 4,
                              .on_piece =
                                  [&](const Tensor& piece, const Tensor& columns) {
                                    EXPECT_TRUE(piece.is_contiguous());
                                    later.emplace_back([=] { columns.copy_(piece); });
                                  },
                              .postpone = [&](const std::function<void()>& task) { later.push_back(task); }};
  const LinearPart part{Weight::of(values), on_device(random({4, 24})), on_device(random({100, 4})), 0.5, {}, &overlap};
  const Tensor y = backend.linear(x, {part});
  const Tensor d_y = activations(y.sizes());
  y.backward(d_y);
  EXPECT_EQ(later.size(), 5);
  EXPECT_FALSE(values.grad().any().item<bool>());
  for (const auto& task : later) task();
  EXPECT_TRUE(agree(y, reference.linear(x.to(at::kFloat), {part})));
  EXPECT_TRUE(agree(values.grad(), d_y.to(at::kFloat).t().mm(x.to(at::kFloat))));
}

// Plays two ranks in turn. A call gives the true result once both have made it with their true values.
class ReplayedRanks : public parallel::Group {
 public:
  void start(size_t rank) { rank_ = rank, call_ = 0; }
  void all_reduce_max(const Tensor& values) const override { values.copy_(values.maximum(meet(values))); }
  Wait start_all_reduce(const Tensor& partial) const override {
    partial.add_(meet(partial));
    return [] {};
  }

 private:
  Tensor meet(const Tensor& own) const {
    auto& both = calls_[call_++];
    both.at(rank_) = own.clone();
    return both.at(1 - rank_).defined() ? both.at(1 - rank_) : both.at(rank_);
  }

  size_t rank_ = 0;
  mutable size_t call_ = 0;
  mutable std::map<size_t, std::array<Tensor, 2>> calls_;
};

// Without a cap, the first shard is padded over the second's first labels.
TEST_P(CudaKernels, RanksThatShareTheVocabularyGetTheWholeLoss) {
  const Tensor x = activations({5, 16});
  const Tensor head = activations({75, 16}) * 0.25;
  const Tensor labels = on_device(at::tensor({0, 37, 38, 74, 7}, at::kLong));
  for (const double cap : {0.0, 3.0}) {
    const Tensor whole = x.to(at::kFloat).clone().requires_grad_();
    const Tensor expected = reference.head_loss(whole, Weight::of(head), labels, {.cap = cap}).sum;
    expected.backward();

    ReplayedRanks ranks;
    std::array<Tensor, 2> losses, inputs;
    for (size_t turn = 0; turn < 6; ++turn) {
      const size_t rank = turn % 2;
      const auto first = static_cast<int64_t>(38 * rank);
      ranks.start(rank);
      inputs[rank] = x.clone().requires_grad_();
      losses[rank] =
          backend.head_loss(inputs[rank], Weight::of(head.slice(0, first, first + 38)), labels - first, {cap, &ranks})
              .sum;
      losses[rank].backward();
    }
    for (const Tensor& loss : losses) EXPECT_TRUE(agree(loss, expected));
    EXPECT_TRUE(agree(inputs[0].grad() + inputs[1].grad(), whole.grad()));
  }
}

// Most of these probabilities are below fp16's smallest number, and the scale is above its largest.
TEST_P(CudaKernels, TheLossKeepsSmallProbabilitiesUnderALargeScale) {
  const Tensor x = activations({1, 8}).fill_(1);
  const Tensor head = on_device(at::zeros({64, 8}));
  head[0].fill_(2.25);
  const auto small_gradients = [&](const Backend& each) {
    const Tensor trained = head.clone().requires_grad_();
    (each.head_loss(x.to(each.activations()), Weight::of(trained), on_device(at::zeros({1}, at::kLong)), {}).sum *
     0x1p20)
        .backward();
    return trained.grad().slice(0, 1);
  };
  EXPECT_TRUE(is_close(small_gradients(backend), small_gradients(reference), 4e-3));
}

TEST_P(CudaKernels, AttentionThatFlashLacksIsTheReference) {
  const Tensor qkv = activations({12, 64});
  const Attention plain{{2, 1, 16}, {{0, 7}, {7, 5}}, 0.25};
  std::vector<Attention> cases(3, plain);
  cases[0].cap = 1;
  cases[1].dropout = {0.5F, 1, on_device(at::arange(12))};
  cases[2].segments[1].earlier_length = 3;
  for (const Attention& each : cases)
    EXPECT_TRUE(backend.attention(qkv, each, {}).equal(reference.attention(qkv, each, {})));
}

TEST(CudaBackend, RefusesATensorFromAnotherDevice) {
  const CudaBackend backend(emulated_platform(), at::kFloat);
  EXPECT_THAT([&] { backend.norm(random({2, 8}), {.gain = at::empty({8}, at::kMeta)}); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("a tensor on meta")));
}

template <class Ours, class Theirs>
void expect_the_same_rounding() {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    const auto exact = static_cast<float>(Theirs(bits, Theirs::from_bits()));
    const float widened = gpu::emulated::widened(Ours{static_cast<uint16_t>(bits)});
    ASSERT_TRUE(std::isnan(exact) ? std::isnan(widened) : widened == exact) << bits;
    const float tie = exact + (static_cast<float>(Theirs(bits + 1, Theirs::from_bits())) - exact) / 2;
    for (const float x : {exact, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie), exact * 1.0003F}) {
      Ours rounded{};
      round_into(rounded, x);
      ASSERT_TRUE(std::isnan(x) ? std::isnan(gpu::emulated::widened(rounded)) : rounded.bits == Theirs(x).x) << x;
    }
  }
}

TEST(EmulatedTypes, RoundAsLibTorchDoes) {
  expect_the_same_rounding<gpu::emulated::Bf16, at::BFloat16>();
  expect_the_same_rounding<gpu::emulated::F16, at::Half>();
}

// Makes a kernel wrong, by running it on other arguments than it was given.
template <auto kKernel, class Change>
void spoil(gpu::Kernels& kernels, Change /*change*/) {
  kernels.*kKernel = [](gpu::Stream stream, const auto& given, auto... jobs) {
    auto work = given;
    Change()(work);
    (gpu::emulated_kernels().*kKernel)(stream, work, jobs...);
  };
}

// Returns the operations that were given up. Each must have been warned of, and all must then be right.
std::vector<Operation> given_up_on(const std::shared_ptr<Platform>& platform, at::ScalarType type) {
  ::testing::internal::CaptureStderr();
  const auto backend = make_checked_backend(platform, type);
  const std::string warnings = ::testing::internal::GetCapturedStderr();
  std::vector<Operation> given_up;
  for (const Check& check : checks_of(*backend)) {
    const bool warned = warnings.find("warning: the kernel for " + check.name + " is not used") != std::string::npos;
    EXPECT_NE(warned, check.passed()) << check.name;
    if (check.passed()) continue;
    EXPECT_THAT(warnings, HasSubstr(check.failure));
    auto operation = Operation::kDequantize;
    while (name_of(operation) != check.name) operation = static_cast<Operation>(static_cast<int>(operation) + 1);
    EXPECT_EQ(run_trial(*backend, operation, 0).failure, "") << check.name;
    given_up.push_back(operation);
  }
  EXPECT_EQ(backend->description().find("with reference implementations") != std::string::npos, !given_up.empty());
  return given_up;
}

TEST_P(CudaKernels, PassTheirFirstUseChecks) { EXPECT_THAT(given_up_on(platform, type), ::testing::IsEmpty()); }

using enum Operation;
using gpu::Kernels;
using ::testing::ElementsAre;

TEST(FirstUse, WrongKernelsGiveWayToTheReference) {
  const auto platform = emulated_platform();
  Kernels& kernels = platform->kernels;
  spoil<&Kernels::dequantize>(kernels, [](gpu::Nf4& work) { work.count = work.count * 9 / 10; });
  spoil<&Kernels::norm_backward>(kernels, [](gpu::NormBackward& work) { work.d_residual = nullptr; });
  spoil<&Kernels::rope>(kernels, [](gpu::Rope& work) { work.direction = 1; });
  spoil<&Kernels::activation>(kernels, [](gpu::Activation& work) { work.function = kernels::Nonlinearity::kSilu; });
  spoil<&Kernels::logit_gradients>(kernels, [](gpu::CrossEntropy& work) { work.cap = 0; });
  spoil<&Kernels::adamw>(kernels, [](gpu::AdamW& work) { work.step.weight_decay = 0; });
  spoil<&Kernels::shrink>(kernels, [](gpu::Adapted& work) { work.u_width -= 1; });
  EXPECT_THAT(given_up_on(platform, at::kBFloat16),
              ElementsAre(kDequantize, kNorm, kRope, kActivation, kHeadLoss, kAdamW, kAdapters));
}

// The rest of the table, so every kernel is shown to be reached by a trial.
TEST(FirstUse, SoDoTheOthers) {
  const auto platform = emulated_platform();
  Kernels& kernels = platform->kernels;
  spoil<&Kernels::quantize>(kernels, [](gpu::Nf4& work) { work.count -= 1; });
  spoil<&Kernels::scale_shift>(kernels, [](gpu::ScaleShift& work) { work.shift = nullptr; });
  spoil<&Kernels::norm_forward>(kernels, [](gpu::NormForward& work) { work.norm.key_gain = work.norm.gain; });
  spoil<&Kernels::dropout>(kernels, [](gpu::Dropout& work) { work.first_column = 0; });
  spoil<&Kernels::log_sums>(kernels, [](gpu::CrossEntropy& work) { work.cap = 0; });
  spoil<&Kernels::sum_of_squares>(kernels, [](gpu::SumOfSquares& work) { work.count -= 8; });
  spoil<&Kernels::decode_attention>(kernels,
                                    [](gpu::DecodeAttention& work) { work.window += work.window > 0 ? 1 : 0; });
  spoil<&Kernels::expand>(kernels, [](gpu::Adapted& work) { work.shape.width -= 8; });
  EXPECT_THAT(given_up_on(platform, at::kBFloat16), ElementsAre(kQuantize, kScaleShift, kHeadNorm, kDropout, kHeadLoss,
                                                                kSumOfSquares, kPagedAttention, kAdapters));
}

TEST(FirstUse, SoDoTheFusedOnes) {
  const auto platform = emulated_platform();
  spoil<&Kernels::rotate_heads>(platform->kernels,
                                [](gpu::RotateHeads& work) { std::swap(work.d_keys, work.d_values); });
  platform->kernels.place_factors = [](gpu::Stream stream, gpu::Type type, std::span<const gpu::PlaceFactor> given) {
    std::vector<gpu::PlaceFactor> jobs(given.begin(), given.end());
    jobs[0].scale = 1;
    gpu::emulated_kernels().place_factors(stream, type, jobs);
  };
  EXPECT_THAT(given_up_on(platform, at::kBFloat16), ElementsAre(kLinear, kRotaryAttention));
}

// ATen has no flash attention on the CPU, so its own calls stand for a LibTorch without it.
TEST(FirstUse, SoDoKernelsAndLibrariesThatCannotStart) {
  struct Lacking : Platform {
    Lacking() : Platform(at::kCPU, gpu::emulated_kernels()) {}
    std::string name() const override { return "a poor GPU"; }
    gpu::Stream stream() const override { return {&emulator}; }
    void add_product(const WideProduct& /*product*/) const override { throw Error("no cuBLAS"); }
    mutable gpu::Emulator emulator;
  };
  const auto platform = std::make_shared<Lacking>();
  platform->kernels.column_gradients = [](gpu::Stream, const gpu::ColumnGradients&) { throw Error("no kernel image"); };
  EXPECT_THAT(given_up_on(platform, at::kBFloat16),
              ElementsAre(kLinear, kScaleShift, kNorm, kHeadNorm, kAttention, kHeadLoss));
}

}  // namespace
}  // namespace graft::ops::cuda
