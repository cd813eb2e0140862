#include "formats/model_weights.h"

#include <set>

#include "base/json.h"
#include "formats/safetensors.h"
#include "formats/torch_load.h"

namespace graft::formats {
namespace {

NamedTensors read_either_format(const fs::path& file) {
  return file.extension() == ".bin" ? torch_load(file) : read_safetensors(file);
}

WeightFiles read_shard_index(const fs::path& path) {
  const Json index = read_json(path);
  if (!index.contains("weight_map")) throw InputError("{}: has no weight_map", path.string());
  WeightFiles files;
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : index["weight_map"].items()) {
    if (!shard.is_string() || fs::path(shard.get<std::string>()).has_parent_path())
      throw InputError("{}: {} is not the name of a file beside it", path.string(), shard.dump());
    files.file_of_tensor[tensor] = shard.get<std::string>();
    shards.insert(shard.get<std::string>());
  }
  files.names.assign(shards.begin(), shards.end());
  return files;
}

}  // namespace

WeightFiles find_model_weights(const fs::path& folder) {
  for (const std::string name : {"model.safetensors", "pytorch_model.bin"}) {
    if (fs::exists(folder / name)) return {.names = {name}};
    if (const fs::path index = folder / (name + ".index.json"); fs::exists(index)) return read_shard_index(index);
  }
  throw InputError(
      "{}: has neither model.safetensors nor pytorch_model.bin, nor an index of their shards; weights in other formats "
      "must be converted to safetensors first",
      folder.string());
}

NamedTensors read_model_weights(const fs::path& folder) {
  const WeightFiles files = find_model_weights(folder);
  NamedTensors tensors;
  for (const std::string& name : files.names) {
    NamedTensors part = read_either_format(folder / name);
    tensors.merge(part);
    if (!part.empty())
      throw InputError("{}: tensor {} is in another shard too", (folder / name).string(), part.begin()->first);
  }
  return tensors;
}

fs::path find_adapter_weights(const fs::path& folder) {
  const fs::path usual = folder / "adapter_model.safetensors";
  const fs::path pickled = folder / "adapter_model.bin";
  return !fs::exists(usual) && fs::exists(pickled) ? pickled : usual;
}

NamedTensors copy_weights(const fs::path& file) {
  NamedTensors tensors = read_either_format(file);
  // Each tensor gets its own allocation, so that keeping a small tensor doesn't keep a large one's memory.
  for (const auto& [name, tensor] : tensors) read_into_memory({tensor});
  return tensors;
}

}  // namespace graft::formats
