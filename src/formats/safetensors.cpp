// The format: a little-endian 64-bit length, a JSON header of that length, then the tensors' bytes.
#include "formats/safetensors.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <bit>

#include "base/json.h"

namespace graft::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr uint64_t kMostHeaderBytes = 100'000'000;  // The safetensors library's own limit.

constexpr std::pair<std::string_view, at::ScalarType> kTypes[] = {{"F32", at::kFloat},
                                                                  {"BF16", at::kBFloat16},
                                                                  {"F16", at::kHalf},
                                                                  {"F64", at::kDouble},
                                                                  {"I64", at::kLong},
                                                                  {"I32", at::kInt},
                                                                  {"I16", at::kShort},
                                                                  {"I8", at::kChar},
                                                                  {"U8", at::kByte},
                                                                  {"BOOL", at::kBool},
                                                                  {"F8_E4M3", at::kFloat8_e4m3fn},
                                                                  {"F8_E8M0", at::kFloat8_e8m0fnu}};

template <class List>
List whole_numbers(const Json& list, const std::string& place) {
  if (!std::ranges::all_of(list, &Json::is_number_integer))
    throw InputError("{} has a shape or data_offsets that are not whole numbers", place);
  return list.get<List>();
}

// The tensors' bytes begin at `data_start`. `unclaimed` is the number that no earlier tensor has used.
Tensor mapped_tensor(const WeightsFile& file, uint64_t data_start, uint64_t& unclaimed, const Json& entry,
                     const std::string& place) {
  const auto type_name = entry.at("dtype").get<std::string>();
  const auto* type = std::ranges::find(kTypes, type_name, [](const auto& pair) { return pair.first; });
  if (type == std::end(kTypes)) throw InputError("{} has the type {}, which isn't supported", place, type_name);
  const auto shape = whole_numbers<std::vector<int64_t>>(entry.at("shape"), place);
  const auto [begin, end] = whole_numbers<std::array<uint64_t, 2>>(entry.at("data_offsets"), place);

  const uint64_t element_size = at::elementSize(type->second);
  uint64_t size = element_size;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > 1LL << 40 || __builtin_mul_overflow(size, extent, &size))
      throw InputError("{} has an impossible shape", place);
  }
  if (begin > end || end - begin != size) throw InputError("{} has a shape that disagrees with its size", place);
  if (const uint64_t data_size = file.size() - data_start; end > data_size) {
    throw InputError("{} ends {} bytes past the end of the file: it is truncated; download or copy it again", place,
                     end - data_size);
  }
  // Without this check, overlapping tensors in a small file could take any amount of memory.
  if (size > unclaimed) throw InputError("{} shares its bytes with other tensors; the file is damaged", place);
  unclaimed -= size;
  if (size == 0) return at::empty({0}, type->second);
  return file.tensor(data_start + begin, shape, type->second);
}

// Returns the header, and the offset of the data that follows it.
std::pair<Json, uint64_t> read_safetensors_header(const WeightsFile& file) {
  uint64_t header_size = 0;
  if (file.size() >= 8) file.read_into(&header_size, 0, 8);
  if (file.size() < 8 || header_size > std::min(file.size() - 8, kMostHeaderBytes)) {
    throw InputError("{}: is truncated or not a safetensors file; download or copy it again", file.name());
  }
  Json header = parse_json(file.read(8, header_size), file.name());
  if (!header.is_object()) throw InputError("{}: its header is not a JSON object", file.name());
  return {std::move(header), 8 + header_size};
}

}  // namespace

Metadata read_safetensors_metadata(const fs::path& path) {
  const Json entries = read_safetensors_header(WeightsFile(path)).first.value("__metadata__", Json::object());
  Metadata metadata;
  for (const auto& [key, value] : entries.items()) {
    if (value.is_string()) metadata[key] = value.get<std::string>();
  }
  return metadata;
}

NamedTensors read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<const WeightsFile>(path);
  const auto [header, data_start] = read_safetensors_header(*file);
  uint64_t unclaimed = file->size() - data_start;
  NamedTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const std::string place = fmt::format("{}: tensor {}", path.string(), name);
    try {
      tensors[name] = mapped_tensor(*file, data_start, unclaimed, entry, place);
    } catch (const Json::exception&) {
      throw InputError("{} lacks a valid dtype, shape or data_offsets", place);
    }
  }
  return tensors;
}

int64_t PlannedTensor::bytes() const {
  return c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(type));
}

void stream_safetensors(const fs::path& path, std::vector<PlannedTensor> tensors, const Metadata& metadata) {
  // The widest types go first, which keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& each) { return at::elementSize(each.type); });
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (const auto& [key, value] : metadata) header["__metadata__"][key] = value;
  int64_t offset = 0;
  for (const PlannedTensor& planned : tensors) {
    const auto* type = std::ranges::find(kTypes, planned.type, [](const auto& pair) { return pair.second; });
    TORCH_INTERNAL_ASSERT(type != std::end(kTypes));
    header[planned.name] = {
        {"dtype", type->first}, {"shape", planned.shape}, {"data_offsets", {offset, offset + planned.bytes()}}};
    offset += planned.bytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');

  AtomicFile file(path);
  file.write({std::bit_cast<std::array<char, 8>>(uint64_t{text.size()}).data(), 8});
  file.write(text);
  for (const PlannedTensor& planned : tensors) {
    const Tensor plain = data_of(planned.compute()).cpu().contiguous();
    TORCH_INTERNAL_ASSERT(plain.sizes() == planned.shape && plain.scalar_type() == planned.type, planned.name);
    file.write({static_cast<const char*>(plain.data_ptr()), plain.nbytes()});
    release_pages(plain);
  }
  file.commit();
}

void write_safetensors(const fs::path& path, const NamedTensors& tensors, const Metadata& metadata) {
  std::vector<PlannedTensor> planned;
  for (const auto& [name, tensor] : tensors)
    planned.push_back({name, tensor.sizes().vec(), tensor.scalar_type(), [&tensor] { return tensor; }});
  stream_safetensors(path, std::move(planned), metadata);
}

void write_model_weights(const fs::path& folder, const std::vector<PlannedTensor>& tensors, int64_t shard_bytes) {
  std::vector<std::vector<PlannedTensor>> shards;
  int64_t total_bytes = 0;
  int64_t room = 0;
  for (const PlannedTensor& planned : tensors) {
    if (shards.empty() || planned.bytes() > room) {
      shards.emplace_back();
      room = shard_bytes;
    }
    shards.back().push_back(planned);
    room -= planned.bytes();
    total_bytes += planned.bytes();
  }
  if (shards.size() <= 1) return stream_safetensors(folder / kModelFile, tensors);

  Json weight_map = Json::object();
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    for (const PlannedTensor& planned : shards[i]) weight_map[planned.name] = file;
    stream_safetensors(folder / file, std::move(shards[i]));
  }
  write_json(folder / kIndexFile, {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}});
}

Tensor take_tensor(NamedTensors& tensors, const std::string& name, at::IntArrayRef shape, const std::string& place) {
  auto entry = tensors.extract(name);
  if (!entry) throw InputError("{}: tensor {} is missing", place, name);
  Tensor tensor = std::move(entry.mapped());
  if (tensor.sizes() != shape) {
    throw InputError("{}: tensor {} has the shape {}, but the configuration calls for {}", place, name,
                     tensor.sizes().vec(), shape.vec());
  }
  if (!tensor.is_floating_point()) {
    throw InputError("{}: tensor {} holds {}, not floating-point numbers", place, name,
                     c10::toString(tensor.scalar_type()));
  }
  if (tensor.element_size() == 1) throw InputError("{}: tensor {} is in FP8, but its scales are missing", place, name);
  if (tensor.scalar_type() != at::kDouble) return tensor;
  Tensor narrowed = tensor.to(at::kFloat);
  release_pages(tensor);
  return narrowed;
}

}  // namespace graft::formats
