#include "workflows/export/export.h"

#include "base/spelling.h"

namespace graft::workflows {

Options ExportSpec::options() {
  Options options = {
      {.name = "to",
       .target = &to,
       .help = "The format to write; vllm is for the newest vLLM",
       .choices = {"merged", "vllm", "vllm-0.11", "vllm-0.12", "gguf"},
       .required = true},
      {.name = "output", .target = &output, .help = "A new or empty folder", .placeholder = "DIR"},
      {.name = "in-place",
       .target = &in_place,
       .help = "vLLM: rewrite RUN and its checkpoints, and keep their former files in as-trained/"},
      {.name = "merge", .target = &merge, .help = "gguf: write a whole model, not an adapter"},
      {.name = "dtype",
       .target = &dtype,
       .help = "The type of the saved weights (default: the base's for a model; an adapter isn't rounded)",
       .choices = {"fp32", "bf16", "fp16", "q8_0"}},
      {.name = "max-shard-size",
       .target = &max_shard_size,
       .help = "merged: the largest size of one file of weights (default: 5GB)",
       .placeholder = "SIZE"}};
  model.declare(options);
  data.declare(options, "Rows to measure the export's loss on (default: the run's own, if they can still be read)");
  compute.declare(options);
  return options;
}

void ExportSpec::check() const {
  const auto refuse_if = [](bool wrong, const std::string& message) {
    if (wrong) throw InputError("{}", message);
  };
  const bool vllm = to.starts_with("vllm");
  refuse_if(model.adapter.empty() && model.model.empty(), "name what to export: graft export RUN --to TARGET ...");
  refuse_if(in_place && !vllm, fmt::format("{} is for the vLLM targets; give {}", spell("in-place"), spell("output")));
  refuse_if(in_place && !output.empty(), fmt::format("give {} or {}, not both", spell("output"), spell("in-place")));
  refuse_if(!in_place && output.empty(), vllm ? fmt::format("{} or {} is required", spell("output"), spell("in-place"))
                                              : spell("output") + " is required");
  refuse_if(in_place && (!dtype.empty() || !model.text.chat_template.empty()),
            fmt::format("{} changes only the layout; with {} or {}, give {}", spell("in-place"), spell("dtype"),
                        spell("chat-template"), spell("output")));
  refuse_if(merge && vllm, fmt::format("{} is for {}; vLLM serves the model that {} writes", spell("merge"),
                                       spell("to", "gguf"), spell("to", "merged")));
  refuse_if(dtype == "q8_0" && to != "gguf", fmt::format("{} is for {}", spell("dtype", "q8_0"), spell("to", "gguf")));
  refuse_if(!max_shard_size.empty() && to != "merged",
            fmt::format("{} is for {}", spell("max-shard-size"), spell("to", "merged")));
  refuse_if(compute.device == "cuda", spell("device", "cuda") + ": an export is computed on the CPU; leave it out");
  refuse_if(compute.precision != "auto" && compute.precision != "fp32",
            fmt::format("{}: an export is computed in fp32; {} sets the type that it is saved in", spell("precision"),
                        spell("dtype")));
}

}  // namespace graft::workflows
