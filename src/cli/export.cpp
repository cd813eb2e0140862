#include "cli/commands.h"
#include "cli/exporting.h"
#include "cli/positional.h"

namespace graft::cli {
namespace {

void check_combination(const ExportOptions& options) {
  const auto refuse_if = [](bool wrong, const char* message) {
    if (wrong) throw InputError("{}", message);
  };
  const bool vllm = options.to.starts_with("vllm");
  const ModelOptions& model = options.model;
  refuse_if(model.adapter.empty() && model.model.empty(), "name what to export: graft export RUN --to TARGET ...");
  refuse_if(options.in_place && !vllm, "--in-place is for the vLLM targets; give --output");
  refuse_if(options.in_place && !options.output.empty(), "give --output or --in-place, not both");
  refuse_if(!options.in_place && options.output.empty(),
            vllm ? "--output or --in-place is required" : "--output is required");
  refuse_if(options.in_place && (!options.dtype.empty() || !model.text.chat_template.empty()),
            "--in-place changes only the layout; with --dtype or --chat-template, give --output");
  refuse_if(options.merge && vllm, "--merge is for --to gguf; vLLM serves the model that --to merged writes");
  refuse_if(options.dtype == "q8_0" && options.to != "gguf", "--dtype q8_0 is for --to gguf");
  refuse_if(!options.max_shard_size.empty() && options.to != "merged", "--max-shard-size is for --to merged");
  refuse_if(options.compute.device == "cuda", "--device cuda: an export is computed on the CPU; leave it out");
  refuse_if(options.compute.precision != "auto" && options.compute.precision != "fp32",
            "--precision: an export is computed in fp32; --dtype sets the type that it is saved in");
}

}  // namespace

int export_command(Arguments arguments) {
  ExportOptions chosen;
  bool json = false;
  Options options = {
      {.name = "to",
       .target = &chosen.to,
       .help = "The layout; vllm is the newest vLLM's",
       .choices = {"merged", "vllm", "vllm-0.11", "vllm-0.12", "gguf"},
       .required = true},
      {.name = "output", .target = &chosen.output, .help = "A new or empty folder", .placeholder = "DIR"},
      {.name = "in-place",
       .target = &chosen.in_place,
       .help = "vLLM: rewrite RUN and its checkpoints, and keep their former files in as-trained/"},
      {.name = "merge", .target = &chosen.merge, .help = "gguf: write a whole model, not an adapter"},
      {.name = "dtype",
       .target = &chosen.dtype,
       .help = "Of the weights (default: the base's for a model; an adapter isn't rounded)",
       .choices = {"fp32", "bf16", "fp16", "q8_0"}},
      {.name = "max-shard-size",
       .target = &chosen.max_shard_size,
       .help = "merged: the most weights in one file (default: 5GB)",
       .placeholder = "SIZE"},
      {.name = "json", .target = &json, .help = "Print the result as JSON"}};
  chosen.model.declare(options);
  chosen.input.declare(options);
  Option& data = *std::ranges::find(options, "data", &Option::name);
  data.required = false;
  data.help = "Rows to measure the export's loss on (default: the run's own, if they can still be read)";
  chosen.compute.declare(options);
  const Usage usage{"export", "Converts RUN, which is short for --adapter RUN, for transformers, vLLM or llama.cpp.",
                    "graft export runs/first --to merged --output models/first"};
  if (!parse_options(usage, options, with_positional_as("adapter", arguments, options))) return 0;
  check_combination(chosen);
  const ExportReport report = export_run(std::move(chosen));
  fmt::print("{}\n", json ? report.json.dump() : report.text);
  return 0;
}

}  // namespace graft::cli
