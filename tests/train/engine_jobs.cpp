#include "train/engine_jobs.h"

#include <unistd.h>

#include "base/random.h"
#include "base/settings.h"
#include "model/adapters/starting.h"
#include "model/weights/loading.h"
#include "model/weights/quantization.h"
#include "ops/cuda/device.h"
#include "parallel/world.h"
#include "train/profile.h"
#include "workflows/run/execute.h"
#include "workflows/run/memory.h"

namespace graft {
namespace {

namespace cuda = ops::cuda;

// The job's own, or `batch_size` random ones of `length` tokens.
std::vector<data::Example> examples_of(const Settings& job, int64_t vocabulary) {
  std::vector<data::Example> examples;
  for (const Json& row : job.json().value("rows", Json::array())) {
    data::Example& example = examples.emplace_back();
    row.at("input_ids").get_to(example.ids);
    row.at("labels").get_to(example.labels);
  }
  for (int64_t row = 0; row < job.size("batch_size", 0); ++row) {
    data::Example& example = examples.emplace_back();
    for (int64_t i = 0; i < job.size("length"); ++i)
      example.ids.push_back(static_cast<int32_t>(derive(row, i) % vocabulary));
    example.labels = example.ids;
    example.labels[0] = data::kIgnored;
  }
  return examples;
}

// On the device, and quantised as they come, so that the peak of memory is that of a real run.
void draw_weights(model::Decoder& decoder, const ops::Backend& backend, bool quantized) {
  const auto draw = [&](model::Projection& each) {
    each.weight.values = at::empty(each.weight.values.sizes(), backend.activations()).normal_(0, 0.02);
  };
  draw(decoder.vocabulary.embedding);
  if (!decoder.config.tied_head) draw(decoder.vocabulary.head);
  for (model::Projection* projection : decoder.projections()) {
    draw(*projection);
    if (quantized) model::quantize(*projection, backend);
  }
}

workflows::ModelToTrain model_of(const Settings& job) {
  const auto method = job.get<std::string>("method");
  const fs::path folder = job.get<std::string>("model");
  workflows::ModelToTrain trained{
      .decoder = job.get("random_weights", false) ? model::blank_decoder(folder) : model::load_decoder(folder),
      .quantized = method.starts_with('q')};
  if (job.has("adapter")) {
    const formats::PeftAdapter start = formats::read_peft_adapter(job.get<std::string>("adapter"));
    trained.adapter = model::continue_adapter(trained.decoder, start, 0, trained.peft.emplace().config);
  } else if (method != "full") {
    formats::LoraConfig& config = trained.peft.emplace().config;
    config.dora = method.ends_with("dora");
    trained.adapter = model::start_adapter(trained.decoder, config, 0);
  }
  return trained;
}

// Plans a run that takes the same rows at every step, and executes it as `graft train` does.
Json run_job(const Settings& job, const std::string& precision, std::unique_ptr<ops::Backend>& backend,
             const workflows::Host& host) {
  workflows::Plan plan{.spec = {.output = job.get<std::string>("output", ""),
                                .fully_sharded = job.get("fully_sharded", false),
                                .compute = {.precision = precision}},
                       .backend = std::move(backend),
                       .model = model_of(job),
                       .trainer = {.shards_optimizer = host.launch.size > 1},
                       .loop = {.steps = job.size("steps"),
                                .update = [](int64_t, int64_t) { return kernels::AdamWStep{2e-4}; },
                                .clip = job.get("clip", 0.0)}};
  const std::vector<data::Example> examples = examples_of(job, plan.model.decoder.config.vocabulary);
  std::vector<model::Row> rows;
  // A rehearsal on the CPU also plans as for a GPU, one with no limit on its memory.
  workflows::MemoryRequest request{.workload = {.on_gpu = true}};
  if (plan.backend->device().is_cpu()) request.budget_bytes = std::numeric_limits<int64_t>::max();
  for (const data::Example& example : examples) {
    rows.push_back({&example});
    request.workload.longest_row = std::max(request.workload.longest_row, example.size());
    request.workload.step_tokens += example.size();
  }
  plan.rows = {.training = [&](int64_t) { return rows; }, .name_rows = [](int64_t) { return "all"; }};
  if (job.has("resume")) plan.start.checkpoint = train::Checkpoints(job.get<std::string>("resume"), 1).newest();
  workflows::plan_memory(plan, host, request);
  if (job.get("random_weights", false))
    draw_weights(plan.model.decoder, *plan.backend, std::exchange(plan.model.quantized, false));

  Json steps = Json::array();
  const auto record = [&](const Json& line) {
    steps.push_back(line);
    if (!job.has("trace")) return;
    if (std::ssize(steps) == plan.loop.steps - 1) start_profile(plan.backend->device().is_cuda());
    if (std::ssize(steps) == plan.loop.steps) stop_profile(job.get<std::string>("trace"));
  };
  const workflows::Observer recorder{.on_metrics = record};
  Json result = workflows::execute(plan, host, {recorder}).report.json;
  result["steps"] = steps;
  backend = std::move(plan.backend);  // The next job uses it too.
  return result;
}

}  // namespace

int run_engine_jobs(const std::vector<std::string>& arguments) {
  const Settings file = Settings::read(arguments.at(0));
  if (const auto status = parallel::start_local_ranks(file.size("ranks", 1), arguments)) return *status;
  const parallel::Launch launch = parallel::detect_launch();
  const parallel::World world(launch, file.size("tensor_parallel_size", 1), _exit);
  const auto precision = file.get<std::string>("precision");
  const at::ScalarType type = precision == "fp32" ? at::kFloat : at::kBFloat16;
  std::unique_ptr<ops::Backend> backend = file.get<std::string>("device") == "cuda"
                                              ? cuda::make_backend(cuda::select_gpu(launch.local_rank), type)
                                              : cuda::make_emulated_backend(type);
  // A run would fall back to the reference implementation, and the comparison would then say nothing of the kernel.
  for (const cuda::Check& check : cuda::checks_of(*backend)) {
    if (!check.passed()) throw Error("{}: {}", check.name, check.failure);
  }
  for (const Json& job : file.json().at("jobs"))
    fmt::print("{}\n", run_job({job, file.place()}, precision, backend, {launch, world.groups()}).dump());
  return 0;
}

}  // namespace graft
