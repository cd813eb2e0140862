#include "workflows/preview_data.h"

#include "base/spelling.h"
#include "base/system.h"
#include "data/report.h"
#include "hub/hub.h"
#include "model/families/families.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/threads_option.h"

namespace graft::workflows {

Options PreviewSpec::options() {
  Options all = {{.name = "model",
                  .target = &model,
                  .help = "A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder",
                  .placeholder = "MODEL",
                  .required = true}};
  data.declare(all);
  data.declare_weights(all);
  text.declare_template(all);
  text.declare_tokens(all);
  objective.declare_name(all);
  all.push_back({.name = "eval-data",
                 .target = &eval_data,
                 .help = "Validation data, to check and to compare with " + spell("data"),
                 .placeholder = "PATH"});
  all.push_back(threads_option(threads));
  return all;
}

DataPreview preview_data(PreviewSpec spec) {
  spec.data.kind = spec.objective.row_kind();
  const fs::path folder = find_model(spec.model, hub::ModelFiles::kWithoutWeights).path;
  const model::Config config = model::read_config(folder);
  DataPreview preview{.text = load_model_text(folder, {}, spec.text)};
  const std::optional<data::TextFormat>& format = preview.text.format;
  const bool has_new_tokens = format && format->tokenizer.size() > preview.text.first_new_token;
  const int64_t vocabulary = std::max<int64_t>(config.vocabulary, has_new_tokens ? format->tokenizer.size() : 0);
  const auto load = [&](const std::vector<std::string>& sources, data::Split split) {
    return spec.data.load(sources, split, config, vocabulary, format,
                          static_cast<int>(spec.threads.value_or(usable_cores())));
  };
  const std::vector<double> shares = spec.data.shares();
  preview.training = load(spec.data.sources, data::Split::kTrain);
  preview.summary = data::report(preview.training) + data::report_shares(preview.training, spec.data.sources, shares);
  if (!spec.eval_data.empty()) {
    const data::Dataset validation = load(spec.eval_data, data::Split::kValidation);
    preview.summary += "validation: " + data::report(validation) + data::report_overlap(preview.training, validation);
  }
  preview.summary.pop_back();  // The last line break.
  return preview;
}

}  // namespace graft::workflows
