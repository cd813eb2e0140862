// Whole steps in bf16 and off the CPU.
#include "base/random.h"
#include "infer/model.h"
#include "model/adapters/dora.h"
#include "model/adapters/new_tokens.h"
#include "model/adapters/saving.h"
#include "model/adapters/starting.h"
#include "model/random_matrices.h"
#include "model/weights/initialization.h"
#include "model/weights/loading.h"
#include "model/weights/placing.h"
#include "model/weights/sharding.h"
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "support/files.h"
#include "support/meta_device.h"
#include "support/tensors.h"
#include "train/loop.h"
#include "train/objectives/objectives.h"
#include "train/small_configs.h"

namespace graft::train {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

at::TensorOptions on_meta() { return at::device(at::kMeta).dtype(at::kBFloat16); }

// The first of two ranks, whose sums change nothing. That will do where there are no values.
class FirstOfTwo final : public parallel::Group {
 public:
  int64_t size() const override { return 2; }
};

const parallel::Group kAlone;
const FirstOfTwo kPair;

model::Decoder random_decoder(const Json& config) {
  model::Decoder decoder = blank_decoder(config);
  for (const model::Parameter& parameter : decoder.parameters()) *parameter.tensor = parameter.tensor->clone();
  model::initialize(decoder, kAlone, 0.15, 0);
  return decoder;
}

formats::LoraConfig put_on_adapter(model::Adapter& adapter, const model::Decoder& decoder, const std::string& method) {
  formats::LoraConfig lora{.rank = 8, .dropout = decoder.config.dropout.hidden, .dora = method == "dora"};
  adapter = model::start_adapter(decoder, lora, 0);
  if (method == "tokens") model::add_tokens(adapter, decoder, {{5}, kVocabulary, kVocabulary + 2}, lora);
  return lora;
}

// A small run, set up in the order that the program does it.
class SmallRun {
 public:
  SmallRun(const Json& config, const std::string& method, const ops::Backend& backend, TrainerSettings settings = {64},
           parallel::Groups groups = parallel::Groups::alone(kAlone), bool fully_sharded = false)
      : decoder_(random_decoder(config)), method_(method) {
    const bool full = method == "full";
    if (!full) put_on_adapter(adapter_, decoder_, method);
    model::make_ready(
        decoder_, adapter_, backend, groups.tensor,
        {.quantized = method == "qlora", .all_train = full, .shards_over = fully_sharded ? &groups.data : nullptr});
    const FrozenModel base{&decoder_};
    if (method == "dpo") settings.objective = make_objective(PairSettings(), base);
    if (method == "kto") settings.objective = make_objective(KtoSettings(), base);
    if (method == "distill") settings.objective = make_objective(DistillationSettings{.ratio = 0.5}, base);
    if (method == "grpo") settings.objective = make_objective(GrpoSettings{.beta = 0.1}, base);
    trainer.emplace(decoder_, adapter_, full ? decoder_.parameters() : model::trained_parameters(decoder_, adapter_),
                    backend, groups, settings);
    for (const int64_t length : {9, 21, 14}) {
      data::Example& example = examples_.emplace_back();
      for (int64_t i = 0; i < length; ++i) {
        example.ids.push_back(static_cast<int32_t>(derive(i < 3 ? 0 : length, i) % kVocabulary));
        example.labels.push_back(i < 5 ? data::kIgnored : example.ids.back());
      }
      if (method != "dpo" && method != "grpo") continue;
      data::Example second = example;
      second.ids.back() = second.labels.back() = second.ids[6] = second.labels[6] = 7;
      example.add_answer(second, data::kRejected);
    }
  }

  std::vector<model::Row> rows(int64_t step) const {
    std::vector<model::Row> rows;
    rows.reserve(examples_.size());
    for (const data::Example& example : examples_) rows.push_back({&example, derive(step, rows.size())});
    return rows;
  }

  QueuedStep queue(int64_t step) {
    StepRows own = rows(step);
    if (method_ == "grpo") own.rollouts = std::make_shared<Rollouts>();
    for (size_t i = 0; own.rollouts && i < examples_.size(); ++i)
      own.rollouts->completions.push_back(
          {{1, examples_[i].trained_tokens_of(0)}, {-1, examples_[i].trained_tokens_of(1)}});
    return trainer->queue(trainer->prepare(own), {.lr = 1e-3, .weight_decay = 0.1, .step = step}, 1);
  }

  std::optional<Trainer> trainer;

 private:
  model::Decoder decoder_;
  std::string method_;
  model::Adapter adapter_;
  std::vector<data::Example> examples_;
};

void expect_no_wait(SmallRun run) {
  const testing::StrictMetaDevice strict;
  EXPECT_TRUE(run.queue(1).figures.is_meta());
  EXPECT_EQ(strict.reads(), 0);
}

// Alone, with each kind of model; then as a shard with Domino's overlap, with a shard of the optimiser, and fully
// sharded.
void expect_no_wait(const std::string& method, const ops::Backend& backend) {
  for (const Json& config : {qwen(), gpt(), gemma()})
    expect_no_wait({config, method, backend, {.micro_batch_tokens = 24, .recomputed_blocks = 1, .counts_zeros = true}});
  expect_no_wait(
      {qwen(), method, backend, {.micro_batch_tokens = 24, .overlap = {true, true}}, {kPair, kPair, kAlone}});
  expect_no_wait(
      {qwen(), method, backend, {.micro_batch_tokens = 24, .shards_optimizer = true}, {kPair, kAlone, kPair}});
  expect_no_wait({qwen(), method, backend, {.micro_batch_tokens = 24}, {kPair, kAlone, kPair}, /*fully_sharded=*/true});
}

// The base, and an adapter of each kind.
class SmallServer {
 public:
  SmallServer(const Json& config, const ops::Backend& backend, const infer::ModelSettings& settings = {},
              const parallel::Group& group = kAlone)
      : base_(random_decoder(config)), model_(base_, {}, backend, group, settings) {
    for (const char* method : {"lora", "dora", "tokens"}) load(method);
    model_.make_cache(std::ssize(adapters_));
  }

  // One batch, with a sequence for each.
  std::vector<Tensor> logits(const std::vector<int32_t>& tokens, int64_t earlier) {
    infer::Step step;
    for (const uint64_t adapter : adapters_)
      step.push_back({adapter, tokens, earlier, earlier + std::ssize(tokens), {std::ssize(step)}});
    return model_.logits(step);
  }

 private:
  void load(const std::string& method) {
    model::Adapter made;
    formats::PeftAdapter adapter{put_on_adapter(made, base_, method)};
    adapter.base_is_transposed = base_.projections()[0]->weight.transposed;
    model::refresh_dora(made, base_, ops::Backend());
    adapter.tensors = model::adapter_tensors(base_, made);
    for (auto& [name, tensor] : adapter.tensors)
      tensor = tensor + model::normal_matrix(1, tensor.numel(), derive(0, method + name)).view_as(tensor) * 0.03;
    const testing::TemporaryFolder folder;
    formats::write_peft_adapter(folder.path(), adapter);
    const infer::AdapterVersion version = model_.check(method, folder.path());
    model_.load(version);
    adapters_.push_back(version.fingerprint);
  }

  model::Decoder base_;
  infer::Model model_;
  std::vector<uint64_t> adapters_ = {0};
};

void expect_only_logits_read(SmallServer server) {
  const testing::StrictMetaDevice strict;
  const size_t rows = server.logits({3, 4, 5}, 0).size() + server.logits({6}, 3).size();
  EXPECT_EQ(rows, 8);
  EXPECT_EQ(strict.reads(), rows);
}

void expect_only_logits_read(const ops::Backend& backend) {
  for (const Json& config : {qwen(), gpt(), gemma()}) expect_only_logits_read({config, backend});
  expect_only_logits_read({qwen(), backend, {.nf4 = true, .fully_sharded = true}, kPair});
}

ops::Backend reference_on_meta() {
  testing::complete_meta_device();
  return ops::Backend(on_meta());
}

// The CUDA backend's own code, with launches that are only counted.
class MetaPlatform : public ops::cuda::Platform {
 public:
  using Flash = ops::cuda::Flash;
  using Kernels = kernels::cuda::Kernels;

  MetaPlatform() : Platform(at::kMeta, idle(std::make_index_sequence<sizeof(Kernels) / sizeof(void (*)())>())) {
    testing::complete_meta_device();
  }

  std::string name() const override { return "meta"; }
  kernels::cuda::Stream stream() const override { return {&launches}; }
  void add_product(const ops::cuda::WideProduct& product) const override {
    EXPECT_TRUE(product.a.values.is_meta() && product.b.values.is_meta() && product.c.values.is_meta());
    ++launches;
  }
  Tensor grouped_product(const Tensor& a, const Tensor& b, const Tensor& ends) const override {
    EXPECT_TRUE(b.is_meta() && ends.is_meta());
    ++launches;
    return b.dim() == 3 ? a.new_empty({a.size(0), b.size(2)}) : a.new_empty({ends.size(0), a.size(0), b.size(1)});
  }
  Flash::Result attend(const Flash& flash) const override {
    for (const Tensor& each : {flash.k, flash.v, flash.query_bounds, flash.key_bounds, flash.key_counts})
      EXPECT_TRUE(!each.defined() || each.is_meta());
    ++launches;
    return {like(flash.q), flash.q.new_empty({flash.q.size(1), flash.q.size(0)}, at::kFloat)};
  }
  std::tuple<Tensor, Tensor, Tensor> attend_backward(const Flash& flash, const Flash::Result& /*result*/,
                                                     const Tensor& d_out) const override {
    launches += 5;  // Flash attention has three kernels here, and ATen sums the keys' and values' gradients by group.
    return {like(d_out), like(flash.k), like(flash.v)};
  }

  mutable int64_t launches = 0;

 private:
  static Tensor like(const Tensor& x) { return x.new_empty(x.sizes()); }
  template <size_t... kEach>
  static Kernels idle(std::index_sequence<kEach...> /*each*/) {
    return {(static_cast<void>(kEach),
             [](kernels::cuda::Stream stream, auto...) { ++*static_cast<int64_t*>(stream.handle); })...};
  }
};

ops::cuda::CudaBackend kernels_on_meta() { return {std::make_shared<MetaPlatform>(), at::kBFloat16}; }

// On the GPU if GRAFT_DEVICE is cuda, and otherwise emulated.
std::unique_ptr<ops::Backend> kernels_in(at::ScalarType type) {
  const char* device = std::getenv("GRAFT_DEVICE");
  if (device != nullptr && std::string_view(device) == "cuda")
    return ops::cuda::make_backend(ops::cuda::select_gpu(0), type);
  return std::make_unique<ops::cuda::CudaBackend>(ops::cuda::emulated_platform(), type);
}

void expect_to_track_fp32(const std::string& method, const ops::Backend& backend) {
  constexpr int64_t kSteps = 6;
  const ops::Backend reference;
  SmallRun exact(qwen(), method, reference);
  SmallRun rounded(qwen(), method, backend);
  const Tensor start = exact.trainer->parameters().weights().clone();
  std::vector<double> losses;
  for (int64_t step = 1; step <= kSteps; ++step) {
    const StepReport expected = exact.queue(step).report();
    const StepReport actual = rounded.queue(step).report();
    EXPECT_NEAR(actual.loss, expected.loss, 0.005 * expected.loss) << "step " << step;
    EXPECT_NEAR(actual.gradient_norm, expected.gradient_norm, 0.03 * expected.gradient_norm) << "step " << step;
    EXPECT_NE(actual.loss, expected.loss) << "nothing was rounded";
    losses.push_back(actual.loss);
  }
  EXPECT_LT(losses.back(), 0.9 * losses.front());
  const Tensor change = exact.trainer->parameters().weights() - start;
  const Tensor error = rounded.trainer->parameters().weights().cpu() - start - change;
  EXPECT_LT(error.norm().item<double>(), 0.15 * change.norm().item<double>());
}

class Method : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Device, Method, ::testing::Values("lora", "dora", "qlora", "full", "tokens"),
                         [](const auto& each) { return each.param; });

TEST_P(Method, TheReferenceStepNeverWaitsForTheDevice) { expect_no_wait(GetParam(), reference_on_meta()); }

TEST_P(Method, TheKernelsStepNeverWaitsForTheDevice) { expect_no_wait(GetParam(), kernels_on_meta()); }

TEST_P(Method, TheReferenceInBf16TracksFp32) { expect_to_track_fp32(GetParam(), ops::Backend(at::kBFloat16)); }

TEST_P(Method, TheKernelsInBf16TrackFp32) { expect_to_track_fp32(GetParam(), *kernels_in(at::kBFloat16)); }

// Returns the launches of a step's forward and backward passes and its update.
int64_t launches_of_a_step(const Json& config, const std::string& method, int64_t micro_batch_tokens = 64) {
  const auto platform = std::make_shared<MetaPlatform>();
  const ops::cuda::CudaBackend backend(platform, at::kBFloat16);
  SmallRun run(config, method, backend, {micro_batch_tokens});
  const testing::StrictMetaDevice strict;
  platform->launches = 0;
  run.queue(1);
  EXPECT_EQ(strict.reads(), 0) << config["model_type"];
  return strict.launches() + platform->launches;
}

TEST(Device, ALayerWithLoraMakesAtMostFiftyLaunches) {
  const int64_t launches =
      launches_of_a_step(qwen_with({{"num_hidden_layers", 3}}), "lora") - launches_of_a_step(qwen(), "lora");
  std::cout << "A layer makes " << launches << " launches.\n";
  EXPECT_LE(launches, 50);
  EXPECT_GE(launches, 4 * 2 + 6) << "the count misses even the base's products and attention";
}

TEST(Device, NoMixerWaitsForTheDevice) {
  for (const Json& config : other_mixers()) {
    for (const char* method : {"lora", "qlora", "full"}) EXPECT_GT(launches_of_a_step(config, method), 0);
  }
}

TEST(Device, MoreExpertsTakeNoMoreLaunches) {
  const Json few = other_mixers()[0];
  Json many = few;
  many["num_experts"] = 16;
  for (const char* method : {"lora", "full"})
    EXPECT_EQ(launches_of_a_step(many, method), launches_of_a_step(few, method));
}

TEST(Device, MoreRowsTakeNoMoreLaunchesInAScan) {
  const ops::Backend backend = reference_on_meta();
  const auto launches = [&](int64_t rows) {
    const ops::RecurrentHeads heads{2, 4, 16, 16};
    ops::Recurrence recurrence;
    for (int64_t row = 0; row < rows; ++row) recurrence.segments.push_back({100 * row, 100});
    const Tensor x = at::empty({100 * rows, heads.packed_width()}, on_meta()).requires_grad_();
    const Tensor taps = x.new_empty({x.size(1), 1, 4}, at::kFloat),
                 gates = x.new_empty({x.size(0), heads.value}, at::kFloat);
    const testing::StrictMetaDevice strict;
    backend.delta_rule(backend.causal_convolution(x, taps, recurrence), gates, gates, heads, recurrence);
    return strict.launches();
  };
  EXPECT_EQ(launches(9), launches(2));
}

TEST(Device, MoreSequencesTakeNoMoreLaunchesInLatentAttention) {
  const ops::cuda::CudaBackend backend = kernels_on_meta();
  const auto launches = [&](int64_t sequences) {
    ops::Attention attention{.heads = {4, 1, 576}, .values_are_keys = true};
    for (int64_t i = 0; i < sequences; ++i) attention.segments.push_back({i, 1, i, i});
    const Tensor indices = at::empty({sequences}, on_meta().dtype(at::kLong));
    const Tensor cache = at::empty({sequences * kernels::kPageTokens, 576}, on_meta());
    const testing::StrictMetaDevice strict;
    backend.paged_attention(cache.new_empty({sequences, 5 * 576}), attention, cache, {indices, indices});
    return strict.launches();
  };
  EXPECT_EQ(launches(9), launches(2));
}

// Compares AdamW's running means of the gradients, since some of these losses start at a constant or at zero.
void expect_to_err_as_the_reference_does(const Json& config, const std::string& method) {
  const auto gradients = [&](const ops::Backend& backend) {
    SmallRun run(config, method, backend);
    for (int64_t step = 1; step <= 2; ++step) EXPECT_TRUE(run.queue(step).report().applied);
    return run.trainer->optimizer().mean().cpu();
  };
  const Tensor exact = gradients(ops::Backend());
  const auto error_of = [&](const ops::Backend& backend) {
    return ((gradients(backend) - exact).norm() / exact.norm()).item<double>();
  };
  SCOPED_TRACE(config["model_type"].get<std::string>() + ", " + method);
  EXPECT_LT(error_of(*kernels_in(at::kFloat)), 1e-3);
  EXPECT_LT(error_of(*kernels_in(at::kBFloat16)), 2 * error_of(ops::Backend(at::kBFloat16)));
}

class OtherObjective : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Device, OtherObjective, ::testing::Values("dpo", "kto", "distill", "grpo"),
                         [](const auto& each) { return each.param; });

TEST_P(OtherObjective, NeverWaitsForTheDevice) { expect_no_wait(GetParam(), kernels_on_meta()); }

TEST_P(OtherObjective, TracksFp32) { expect_to_err_as_the_reference_does(qwen(), GetParam()); }

TEST(Device, TheOtherMixersTrackFp32) {
  for (const Json& config : other_mixers()) {
    for (const char* method : {"lora", "full"}) expect_to_err_as_the_reference_does(config, method);
  }
}

TEST(Device, RolloutsComeFromTheWeightsThatTrain) {
  const auto logits_after_steps = [](const ops::Backend& backend, int64_t steps) {
    SmallRun run(qwen(), "grpo", backend);
    for (int64_t step = 1; step <= steps; ++step) run.queue(step);
    infer::Model sampler(backend, kAlone);
    sampler.use_weights(run.trainer->decoder(), run.trainer->adapter());
    sampler.make_cache(1);
    sampler.logits({{0, {3, 5, 8}, 0, 3, {0}}});
    return sampler.logits({{0, {9}, 3, 4, {0}}})[0];
  };
  const Tensor actual = logits_after_steps(*kernels_in(at::kFloat), 2);
  EXPECT_TRUE(testing::is_close(actual, logits_after_steps(ops::Backend(), 2), 1e-3));
  EXPECT_FALSE(testing::is_close(actual, logits_after_steps(ops::Backend(), 0), 1e-2));
}

TEST(Device, TheReferenceServedStepWaitsOnlyForItsLogits) { expect_only_logits_read(reference_on_meta()); }

TEST(Device, TheKernelsServedStepWaitsOnlyForItsLogits) { expect_only_logits_read(kernels_on_meta()); }

TEST(Device, TheKernelsServeWhatTheReferenceDoes) {
  const ops::Backend reference;
  for (const auto& [type, tolerance] : {std::pair(at::kFloat, 1e-4), std::pair(at::kBFloat16, 0.06)}) {
    const auto backend = kernels_in(type);
    for (const Json& config : {qwen(), gpt(), gemma()}) {
      SmallServer exact(config, reference);
      SmallServer fused(config, *backend);
      for (const auto& [tokens, earlier] :
           {std::pair(std::vector{3, 5, 8, 1, 9, 2, 4, 7, 6}, 0), {{11, 12}, 9}, {{5}, 11}}) {
        const std::vector<Tensor> expected = exact.logits(tokens, earlier);
        const std::vector<Tensor> actual = fused.logits(tokens, earlier);
        for (size_t i = 0; i < expected.size(); ++i)
          EXPECT_TRUE(testing::is_close(actual[i], expected[i], tolerance)) << config["model_type"] << ", " << i;
        EXPECT_FALSE(testing::is_close(actual[1], expected[0], tolerance)) << "the adapter changes nothing";
      }
    }
  }
}

TEST(Device, TheLoopPreparesTheNextStepBeforeItsOneWait) {
  const ops::Backend backend = reference_on_meta();
  SmallRun run(qwen(), "lora", backend);
  const Checkpoints nowhere("", 1);
  const testing::StrictMetaDevice strict;
  std::vector<int64_t> reads_before_rows;
  Loop(*run.trainer, nowhere,
       {.steps = 3, .update = [](int64_t, int64_t) { return kernels::AdamWStep{1e-3}; }, .ends_with_checkpoint = false},
       {.rows =
            [&](int64_t step) {
              reads_before_rows.push_back(strict.reads());
              return run.rows(step);
            },
        .record = [](const Json&) {},
        .signal = [] { return 0; }})
      .run();
  EXPECT_THAT(reads_before_rows, ::testing::ElementsAre(0, 0, 1));
  EXPECT_EQ(strict.reads(), 3);
}

TEST(StrictMetaDevice, CatchesWhatWouldFailOrWaitOnAGpu) {
  const testing::StrictMetaDevice strict;
  const Tensor there = at::ones({2, 2}, on_meta());
  const Tensor here = at::ones({2, 2}, at::kBFloat16);
  EXPECT_THAT([&] { there.mm(here); }, ThrowsMessage<Error>(HasSubstr("stray CPU tensor")));
  EXPECT_THAT([&] { there.sum().item(); }, ThrowsMessage<Error>(HasSubstr("waits")));
  EXPECT_THAT([&] { there.nonzero(); }, ThrowsMessage<Error>(HasSubstr("waits")));
  EXPECT_THAT([&] { here.to(on_meta()); }, ThrowsMessage<Error>(HasSubstr("waits")));
  const Tensor leaf = there.clone().requires_grad_();
  const Tensor stray_in_backward =
      ops::differentiable(there, {leaf}, [&](const Tensor& gradient) { return std::vector{gradient.mm(here)}; });
  EXPECT_THAT([&] { stray_in_backward.sum().backward(); }, ThrowsMessage<Error>(HasSubstr("stray CPU tensor")));
  EXPECT_NO_THROW(there.mm(ops::Backend(on_meta()).upload(here)));
  EXPECT_EQ(strict.reads(), 0);
  there.cpu();
  EXPECT_EQ(strict.reads(), 1);
}

}  // namespace
}  // namespace graft::train
