// One rank of bench/overlap.py: times a step of full training under each kind of overlap.
// Usage: overlap_bench MODEL_FOLDER ROWS LENGTH MODE...
#include <ATen/Parallel.h>
#include <unistd.h>

#include "base/progress.h"
#include "base/random.h"
#include "model/weights/initialization.h"
#include "model/weights/loading.h"
#include "model/weights/placing.h"
#include "ops/cpu/backend.h"
#include "parallel/world.h"
#include "train/trainer.h"

namespace graft {
namespace {

// A group that counts the bytes that it all-reduces, and skips its collectives unless `coupled`.
struct MeteredGroup final : parallel::Group {
  explicit MeteredGroup(const Group& real) : real(real) {}

  int64_t rank() const override { return real.rank(); }
  int64_t size() const override { return real.size(); }
  Wait start_all_reduce(const Tensor& partial) const override {
    if (!coupled) return [] {};
    bytes += partial.nbytes();
    return real.start_all_reduce(partial);
  }
  void all_reduce_max(const Tensor& values) const override {
    if (coupled) real.all_reduce_max(values);
  }

  const Group& real;
  bool coupled = true;
  mutable size_t bytes = 0;
};

void run(const std::vector<std::string>& arguments) {
  const int64_t count = std::stol(arguments.at(1));
  const int64_t length = std::stol(arguments.at(2));
  const parallel::Launch launch = parallel::detect_launch();
  const parallel::World world(launch, launch.size, _exit);
  MeteredGroup shards(world.groups().tensor);
  at::set_num_threads(1);
  const ops::CpuBackend backend(ops::Precision::kFp32);
  model::Decoder decoder = model::blank_decoder(arguments.at(0));
  decoder.config.dropout = {};
  model::Adapter none;
  model::make_ready(decoder, none, backend, shards, {.all_train = true});

  std::vector<data::Example> examples(count);
  std::vector<model::Row> rows;
  for (data::Example& example : examples) {
    for (int64_t i = 0; i <= length; ++i)
      example.ids.push_back(static_cast<int32_t>(derive(rows.size(), i) % decoder.config.vocabulary));
    example.labels = example.ids;
    example.labels[0] = data::kIgnored;
    rows.push_back({&example});
  }

  train::Trainer trainer(decoder, none, decoder.parameters(), backend, {shards, shards, world.groups().data},
                         {.micro_batch_tokens = count * length});
  model::initialize(decoder, shards, 0.02, 0);
  trainer.step(rows, {.lr = 0}, 1);
  for (const std::string& mode : std::span(arguments).subspan(3)) {
    trainer.set_overlap({mode == "batch" || mode == "hybrid", mode == "weight" || mode == "hybrid"});
    // These barriers make the ranks start together, and end the timing when both are done.
    shards.real.all_reduce(at::zeros({1}));
    shards.coupled = mode != "uncoupled";
    shards.bytes = 0;
    const Stopwatch watch;
    const double loss = trainer.step(rows, {.lr = 0}, 1).loss;
    shards.real.all_reduce(at::zeros({1}));
    fmt::print(
        "{}\n",
        Json{{"mode", mode}, {"seconds", watch.seconds()}, {"loss", loss}, {"summed_bytes", shards.bytes}}.dump());
  }
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  try {
    graft::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
