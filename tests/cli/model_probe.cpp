// For the parity tests: writes a model's logits for some ids, and its projections' weights as the kernels read them.
#include <ATen/ops/eye.h>

#include "cli/arguments.h"
#include "formats/safetensors.h"
#include "workflows/inputs/tuned_model.h"

namespace graft::cli {
namespace {

int probe(Arguments arguments) {
  workflows::ModelSpec model;
  workflows::Compute compute;
  std::vector<std::string> ids;
  std::string output;
  bool weights = false;
  Options options = {{"ids", &ids}, {"output", &output}, {"weights", &weights}};
  model.declare(options);
  compute.declare(options);
  if (!parse_options({}, options, arguments)) return 0;

  const auto backend = compute.start(workflows::Work::kGeneration);
  workflows::TunedModel tuned(model, *backend);
  data::Example example;
  for (const std::string& id : ids) example.ids.push_back(std::stoi(id));

  example.labels = example.ids;
  const parallel::Group group;
  model::Batch batch = model::make_batches({{&example}}, {.shares_prefix = false, .whole_rows = true})[0];
  batch.outputs = at::arange(example.size());
  batch.use(tuned.adapter);
  formats::NamedTensors tensors = {{"logits", model::Schedule{tuned.decoder, *backend, group}.logits(batch)[0]}};
  if (weights) {
    for (const model::Projection* each : tuned.decoder.projections()) {
      tensors[each->name] = backend->linear(at::eye(each->weight.in), {{each->under(tuned.adapter).weight}}).t();
    }
  }
  formats::write_safetensors(output, tensors);
  return 0;
}

}  // namespace
}  // namespace graft::cli

int main(int argc, char** argv) { return graft::cli::probe(std::vector<std::string>(argv + 1, argv + argc)); }
