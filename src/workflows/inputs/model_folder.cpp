#include "workflows/inputs/model_folder.h"

#include "hub/settings.h"
#include "import/gguf_folder.h"
#include "model/weights/loading.h"

namespace graft::workflows {

hub::ModelFolder find_model(const std::string& source, hub::ModelFiles files) {
  hub::ModelFolder found = hub::resolve_model(source, files);
  if (!fs::is_directory(found.path)) found.path = importing::folder_for_gguf(found.path, hub::graft_cache() / "gguf");
  return found;
}

model::Decoder load_base(const fs::path& folder) { return model::load_decoder(importing::open_any_model(folder)); }

std::string name_of_model_in(const fs::path& folder) {
  return importing::gguf_file_in(folder).value_or(folder).string();
}

void check_can_train_whole(const fs::path& folder, const std::string& name, const std::string& cause) {
  const model::Config config = model::read_config(folder);
  if (!config.is_quantized()) return;
  throw InputError(
      "{}: {} is stored in {}, which can't train; take the original model, or the unquantised copy that "
      "`graft export --to merged` makes",
      cause, name, config.quantization.name);
}

}  // namespace graft::workflows
