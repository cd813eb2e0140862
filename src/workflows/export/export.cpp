#include "workflows/export/export.h"

#include <fcntl.h>
#include <fmt/ranges.h>

#include <cstring>

#include "base/home_paths.h"
#include "base/log.h"
#include "base/plural.h"
#include "base/spelling.h"
#include "export/adapter_folders.h"
#include "export/gguf.h"
#include "export/merged.h"
#include "export/published_files.h"
#include "export/staging.h"
#include "export/vllm.h"
#include "hub/hub.h"
#include "import/gguf_folder.h"
#include "model/weights/loading.h"
#include "text/text_files.h"
#include "workflows/export/check.h"
#include "workflows/inputs/adapter_base.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/run_settings.h"
#include "workflows/run/saved_files.h"

namespace graft::workflows {
namespace {

using exporting::GgufType;
using exporting::Source;
using exporting::StagedFolder;
using exporting::VllmRelease;

struct Dtype {
  std::string_view name;
  at::ScalarType type;
  GgufType gguf;
};

constexpr Dtype kDtypes[] = {{"fp32", at::kFloat, GgufType::kF32},
                             {"bf16", at::kBFloat16, GgufType::kBF16},
                             {"fp16", at::kHalf, GgufType::kF16},
                             {"q8_0", at::ScalarType::Undefined, GgufType::kQ8}};

const Dtype& dtype_of(const std::string& name, at::ScalarType otherwise) {
  return *(name.empty() ? std::ranges::find(kDtypes, otherwise, &Dtype::type)
                        : std::ranges::find(kDtypes, name, &Dtype::name));
}

Source source_of(const TunedModel& tuned) {
  // A model that wasn't tuned here has no small update to keep, and rounding to nearest has the least error.
  const bool is_tuned = tuned.peft || holds_run_settings(tuned.base_folder);
  return {.decoder = tuned.decoder,
          .adapter = tuned.adapter,
          .peft = tuned.peft ? &*tuned.peft : nullptr,
          .base_folder = tuned.base_folder,
          .text_folder = tuned.text_folder,
          .stops = tuned.stops,
          .trained_on_nf4 = tuned.nf4,
          .rounding = is_tuned ? model::Rounding::kStochastic : model::Rounding::kNearest};
}

void write_text_files(const TunedModel& tuned, const fs::path& folder) {
  text::copy_text_files(tuned.text_folder, folder);
  const bool has_own = tuned.peft && fs::exists(tuned.adapter_folder / "generation_config.json");
  write_generation_config(has_own ? tuned.adapter_folder : tuned.base_folder, tuned.stops, folder);
}

// Returns the adapter with the name of its base replaced, since the user may have said that the base has moved.
formats::PeftAdapter naming_base(formats::PeftAdapter adapter, const hub::ModelFolder& base) {
  adapter.base_model = base.name;
  adapter.base_revision = base.revision;
  return adapter;
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("-_./=:@+,", c) != nullptr; };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

// One export. Nothing outside its temporary folders changes before the last step.
class Exporter {
 public:
  Exporter(ExportSpec spec, const ListenForStop& listen_for_stop)
      : spec_(std::move(spec)), stop_signal_(listen_for_stop()) {
    spec_.compute.device = "cpu";  // An export streams from file to file, so a GPU would only add copies.
    backend_ = spec_.compute.start(Work::kGeneration);
  }

  Report to_output() {
    const StagedFolder staged(spec_.output);
    write(staged.path(), /*with_checkpoints=*/true);
    staged.commit();
    return report_;
  }

  Report replacing_output(const char* marker) {
    const StagedFolder staged(spec_.output, StagedFolder::IfOccupied::kOverwrite);
    write(staged.path(), /*with_checkpoints=*/false);
    write_file(staged.path() / marker, "");
    staged.commit();
    return report_;
  }

  Report in_place() {
    const hub::ModelFolder run = find_model(run_name());
    if (run.name != run.path)
      throw InputError("{}: is not a local folder, so it can't change; give {}", run_name(), spell("output"));
    const File lock(run.path, O_RDONLY | O_DIRECTORY);
    if (!lock.try_lock())
      throw InputError("{}: a run is using it; wait for that, or give {}", run_name(), spell("output"));
    spec_.output = run_name();
    exporting::StagedAdapters staged;
    int rewritten = 0;
    for_each_adapter(/*with_checkpoints=*/true, [&](const TunedModel& tuned, const fs::path& /*relative*/,
                                                    const exporting::VllmAdapter& converted) {
      if (!converted.differs) return tuned.adapter_folder;
      formats::write_peft_adapter(staged.stage(tuned.adapter_folder), converted.adapter);
      ++rewritten;
      return tuned.adapter_folder;
    });
    stop_if_interrupted();
    staged.commit();
    report_.json["rewritten"] = rewritten;
    report_.text.insert(0, rewritten == 0
                               ? fmt::format("{} needs no change.", run_name())
                               : fmt::format("Rewrote {} in {}. Each folder's former files are in its {}/; resume "
                                             "another trainer, or merge, from there.",
                                             counted(rewritten, "adapter"), run_name(), train::kAsTrainedFolder));
    return report_;
  }

 private:
  // Writes one converted adapter, given its model and its folder's path within the run. Returns the folder that holds
  // its tokenizer files.
  using AdapterWriter = std::function<fs::path(const TunedModel&, const fs::path&, const exporting::VllmAdapter&)>;

  const std::string& run_name() const { return spec_.run_name(); }

  void stop_if_interrupted() const {
    if (const int signal = stop_signal_(); signal != 0) throw Interrupted(signal);
  }

  void write(const fs::path& folder, bool with_checkpoints) {
    if (spec_.to.starts_with("vllm")) {
      write_vllm(folder, with_checkpoints);
    } else {
      const TunedModel tuned(spec_.model, *backend_);
      if (spec_.to == "merged") {
        write_merged(tuned, folder);
      } else if (spec_.merge || !tuned.peft) {
        write_gguf_model(tuned, folder);
      } else {
        write_gguf_adapter(tuned, folder);
      }
    }
    stop_if_interrupted();
  }

  // Adds to the report how much of the run the export keeps, or refuses the export.
  void check(const TunedModel& tuned, const std::vector<data::Example>& rows, exporting::Replica exported) {
    const exporting::Comparison comparison(source_of(tuned), std::move(exported), [this] { stop_if_interrupted(); });
    const Report measured = check_export(spec_, tuned, rows, comparison);
    report_.json.update(measured.json);
    report_.text += measured.text;
  }

  // Returns the base model under the name that a user would give it.
  hub::ModelFolder base_of(const TunedModel& tuned) const {
    if (!tuned.peft) return {.name = run_name()};
    if (spec_.model.model.empty() || spec_.model.adapter.empty())
      return {.name = tuned.peft->base_model, .revision = tuned.peft->base_revision};
    return find_model(spec_.model.model);
  }

  void report_model(const TunedModel& tuned, const fs::path& saved, const Dtype& dtype) {
    const std::string base = base_of(tuned).name;
    const model::Config& config = tuned.decoder.config;
    const std::string_view format = tuned.nf4               ? four_bit_format_of(tuned.base_folder)
                                    : config.is_quantized() ? std::string_view(config.quantization.name)
                                                            : "unquantised";
    report_.json = {{"target", spec_.to},
                    {"output", saved.string()},
                    {"dtype", dtype.name},
                    {"base", base},
                    {"quantization", !tuned.nf4        ? "none"
                                     : format == "FP4" ? "fp4"
                                                       : "nf4"}};
    report_.text = fmt::format("Saved {} in {}: {}the {} weights of {}.", saved.string(), dtype.name,
                               tuned.peft ? "the adapter merged into " : "", format, base);
  }

  void write_merged(const TunedModel& tuned, const fs::path& folder) {
    const std::string& shard_size = spec_.max_shard_size;
    const int64_t shard_bytes = parse_size(shard_size.empty() ? "5GB" : shard_size, spell("max-shard-size"));
    const std::vector<data::Example> rows = rows_to_check(spec_, tuned);
    model::MergedModel merged = model::merge(tuned.decoder, tuned.adapter);
    for (model::MergedTensor& tensor : merged.tensors) {
      tensor.compute = [this, compute = std::move(tensor.compute)] {
        stop_if_interrupted();
        return compute();
      };
    }
    const Dtype& dtype = dtype_of(spec_.dtype, tuned.decoder.stored_type);
    exporting::write_merged(merged, dtype.type, source_of(tuned).rounding, shard_bytes, folder);
    exporting::copy_processor_files(tuned.base_folder, folder);
    write_text_files(tuned, folder);
    exporting::hide_home_folders(folder);
    report_model(tuned, spec_.output, dtype);
    check(tuned, rows, {model::load_decoder(folder)});
  }

  void write_gguf_model(const TunedModel& tuned, const fs::path& folder) {
    const Source source = source_of(tuned);
    const Dtype& dtype = dtype_of(spec_.dtype, tuned.decoder.stored_type);
    const bool changes_weights =
        tuned.peft || tuned.nf4 || tuned.decoder.config.is_quantized() || dtype.type != tuned.decoder.stored_type;
    const bool is_checked = changes_weights || !spec_.data.sources.empty();
    const auto rows = is_checked ? rows_to_check(spec_, tuned) : std::vector<data::Example>();
    exporting::write_gguf_model(source, dtype.gguf, folder / "model.gguf");
    report_model(tuned, fs::path(spec_.output) / "model.gguf", dtype);
    if (is_checked) check(tuned, rows, exporting::merged_replica(exporting::gguf_model_as_stored(source, dtype.gguf)));
    write_modelfile(exporting::ollama_modelfile(source, "./model.gguf", ""), folder, "");
  }

  void write_gguf_adapter(const TunedModel& tuned, const fs::path& folder) {
    const Source source = source_of(tuned);
    const std::string base = base_of(tuned).name;
    exporting::check_gguf_adapter(source);
    if (tuned.nf4 && spec_.model.quantization.empty()) {
      throw InputError(
          "{}: is for {} weights, which a usual GGUF of its base doesn't have. Add {}; or {}, to use it on a base "
          "that is exported with that flag too; or {} to accept the difference",
          run_name(), four_bit_format_of(tuned.base_folder), spell("merge"), spell("quantization", "nf4"),
          spell("quantization", "none"));
    }
    const Dtype& dtype = dtype_of(spec_.dtype, at::kFloat);
    exporting::write_gguf_adapter(source, dtype.gguf, folder / "adapter.gguf");
    const std::string file = (fs::path(spec_.output) / "adapter.gguf").string();
    report_.json = {{"target", spec_.to}, {"output", file}, {"dtype", dtype.name}, {"base", base}};
    report_.text = fmt::format("Saved {} in {}. Give it to llama.cpp as --lora, with {}{}{}.", file, dtype.name,
                               importing::gguf_file_in(tuned.base_folder) ? "" : "a GGUF of ", base,
                               tuned.nf4 ? " that is exported with " + spell("quantization", "nf4") : "");
    if (dtype.type != at::kFloat || !spec_.data.sources.empty())
      check(tuned, rows_to_check(spec_, tuned), {tuned.decoder, exporting::gguf_adapter_as_stored(source, dtype.gguf)});
    const std::optional<fs::path> base_file = importing::gguf_file_in(tuned.base_folder);
    write_modelfile(exporting::ollama_modelfile(source, base_file ? without_home_folders(*base_file) : "./base.gguf",
                                                "./adapter.gguf"),
                    folder, base_file ? "" : ", put that GGUF beside it as base.gguf, and then");
  }

  void write_modelfile(const std::optional<std::string>& text, const fs::path& folder, std::string_view first_step) {
    const std::string file = (fs::path(spec_.output) / "Modelfile").string();
    report_.json["modelfile"] = text ? Json(file) : Json();
    if (!text) {
      report_.text +=
          "\nNo Modelfile was written for Ollama, which needs a chat template with fixed text around each turn.";
      return;
    }
    write_file(folder / "Modelfile", *text);
    report_.text += fmt::format("\nFor Ollama{}: ollama create NAME -f {}", first_step, shell_word(file));
  }

  void write_vllm(const fs::path& folder, bool with_checkpoints) {
    for_each_adapter(with_checkpoints,
                     [&](const TunedModel& tuned, const fs::path& relative, const exporting::VllmAdapter& converted) {
                       fs::path into = folder / relative;
                       fs::create_directories(into);
                       exporting::copy_documents(tuned.adapter_folder, into);
                       write_text_files(tuned, into);
                       formats::write_peft_adapter(into, naming_base(converted.adapter, base_of(tuned)));
                       exporting::hide_home_folders(into);
                       return into;
                     });
    report_.text.insert(
        0, fmt::format("Saved {} in {}.", counted(report_.json["adapters"].size(), "adapter"), spec_.output));
  }

  // Converts each checkpoint and then the result. Only the last is measured, and the report says how to serve that one.
  void for_each_adapter(bool with_checkpoints, const AdapterWriter& write) {
    const fs::path run = formats::adapter_files_in(find_model(run_name()).path);
    std::vector<fs::path> relatives;
    for (const fs::path& folder : with_checkpoints ? exporting::checkpoint_folders(run) : std::vector<fs::path>()) {
      if (formats::holds_adapter(folder)) {
        relatives.push_back(folder.filename());
      } else if (!fs::exists(folder / "config.json")) {
        log::warn("{}: has no adapter_config.json, so it is passed over", folder.string());
      }
    }
    if (relatives.empty() || formats::holds_adapter(run)) relatives.emplace_back();

    std::optional<at::ScalarType> type;
    if (!spec_.dtype.empty()) type = dtype_of(spec_.dtype, at::kFloat).type;
    report_.json = {{"target", spec_.to}, {"output", spec_.output}};
    for (const fs::path& relative : relatives) {
      stop_if_interrupted();
      ModelSpec model = spec_.model;
      (model.adapter.empty() ? model.model : model.adapter) = (run / relative).string();
      const TunedModel tuned(model, *backend_);
      const auto converted = exporting::convert_for_vllm(source_of(tuned), release_of(spec_.to), type);
      for (const std::string& warning : converted.warnings) log::warn("{}: {}", tuned.adapter_folder.string(), warning);
      const fs::path written = write(tuned, relative, converted);
      const fs::path served = relative.empty() ? fs::path(spec_.output) : spec_.output / relative;
      report_.json["adapters"].push_back(served.string());
      if (relative != relatives.back()) continue;
      if (converted.differs || !spec_.data.sources.empty())
        check(tuned, rows_to_check(spec_, tuned), exporting::adapted_replica(source_of(tuned), converted.adapter));
      report_serving(tuned, converted.adapter, served, exporting::has_own_text(written, tuned.base_folder));
    }
  }

  void report_serving(const TunedModel& tuned, const formats::PeftAdapter& adapter, const fs::path& folder,
                      bool has_own_text) {
    const hub::ModelFolder base = base_of(tuned);
    std::vector<std::string> words = {"vllm", "serve", base.name};
    if (!base.revision.empty()) words.insert(words.end(), {"--revision", base.revision});
    if (tuned.nf4) words.insert(words.end(), {"--quantization", "bitsandbytes"});
    std::ranges::copy(exporting::vllm_flags(adapter), std::back_inserter(words));
    words.insert(words.end(), {"--lora-modules", "tuned=" + folder.string()});
    // vLLM doesn't look for a tokenizer or a generation config in an adapter's folder.
    if (has_own_text) words.insert(words.end(), {"--tokenizer", folder, "--generation-config", folder});
    report_.json["serve"] = words;
    std::ranges::transform(words, words.begin(), shell_word);
    report_.text +=
        fmt::format("\nServe it with vLLM {}:\n  {}",
                    release_of(spec_.to) == VllmRelease::k011 ? "0.11.0" : "0.12 or later", fmt::join(words, " "));
  }

  ExportSpec spec_;
  std::unique_ptr<ops::Backend> backend_;
  StopSignal stop_signal_;
  Report report_;
};

}  // namespace

VllmRelease release_of(const std::string& target) {
  return target == "vllm-0.11" ? VllmRelease::k011 : VllmRelease::k012;
}

Report export_run(ExportSpec spec, const ListenForStop& listen_for_stop) {
  spec.check();
  const bool in_place = spec.in_place;
  Exporter exporter(std::move(spec), listen_for_stop);
  return in_place ? exporter.in_place() : exporter.to_output();
}

Report export_result(ExportSpec spec, const char* marker, const ListenForStop& listen_for_stop) {
  return Exporter(std::move(spec), listen_for_stop).replacing_output(marker);
}

}  // namespace graft::workflows
