#include "workflows/inputs/adapter_base.h"

#include <fmt/ranges.h>

#include "base/spelling.h"
#include "model/families/families.h"
#include "workflows/inputs/run_settings.h"

namespace graft::workflows {
namespace {

// Returns the folder that would hold the run.yaml of an adapter's run. `tune` keeps it beside its epoch folders.
fs::path settings_folder_of(const fs::path& adapter) {
  const fs::path folder = fs::canonical(adapter);
  const bool is_epoch = folder.filename().string().starts_with("epoch_") && !holds_run_settings(folder);
  return is_epoch ? folder.parent_path() / "recipe_state" : folder;
}

}  // namespace

Option allow_different_base_option(bool& target) {
  return {.name = "allow-different-base",
          .target = &target,
          .help = "Put an adapter on other weights than those that it was trained against",
          .affects_result = false};
}

std::string_view four_bit_format_of(const fs::path& model_folder) {
  return model::read_config(model_folder).quantization.name == "FP4" ? "FP4" : "NF4";
}

std::optional<bool> trained_on_nf4(const fs::path& adapter) {
  if (const auto record = formats::read_base_record(adapter)) return record->nf4;
  // The adapters of release 0.1 have no record, but their run's settings name the method.
  std::string method;
  read_run_settings(settings_folder_of(adapter), {{.name = "method", .target = &method}});
  if (method.empty()) return std::nullopt;
  return method == "qlora" || method == "qdora";
}

std::optional<std::string> check_adapter_base(const fs::path& adapter, const BaseInUse& base) {
  std::vector<std::string> differences;
  const auto record = formats::read_base_record(adapter);
  if (record && !record->weights.matches(base.weights)) {
    differences.push_back(fmt::format("was trained on other weights than those of {}", base.name));
    if (!base.may_differ) {
      throw InputError("{}: {}. Give the model that it was trained on, or {} to use this one", adapter.string(),
                       differences.back(), spell("allow-different-base"));
    }
  }
  const std::string_view trained_format = record && record->fp4 ? "FP4" : "NF4";
  if (record && record->nf4 && base.nf4 && trained_format != base.four_bit_format) {
    differences.push_back(
        fmt::format("was trained on {} weights, but the base would be in {}", trained_format, base.four_bit_format));
    if (!base.may_differ) {
      throw InputError("{}: {}. Give the model that it was trained on, or {} to use this one", adapter.string(),
                       differences.back(), spell("allow-different-base"));
    }
  }
  if (const std::optional<bool> nf4 = trained_on_nf4(adapter); nf4 && *nf4 != base.nf4) {
    differences.push_back(
        *nf4 ? fmt::format("was trained on {} weights, but the base is unquantised", trained_format)
             : fmt::format("was trained on unquantised weights, but the base is in {}", base.four_bit_format));
    if (!base.quantization_was_chosen && !base.may_differ) {
      throw InputError("{}: {}. {}", adapter.string(), differences.back(),
                       *nf4 ? fmt::format("Give {} to match it, or {} to accept the difference",
                                          spell("quantization", "nf4"), spell("quantization", "none"))
                            : fmt::format("Give an unquantised model to match it, or {} to accept the difference",
                                          spell("quantization", "nf4")));
    }
  }
  if (differences.empty()) return std::nullopt;
  return fmt::format("it {}", fmt::join(differences, "; it "));
}

}  // namespace graft::workflows
