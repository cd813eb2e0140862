// Versions 2 and 3 of the format. Numbers are little-endian, and a string or an array opens with its 64-bit length.
#include "import/gguf_file.h"

#include <ggml.h>

#include <bit>
#include <cmath>

#include "base/checksum.h"

namespace graft::importing {
namespace {

constexpr uint64_t kMostHeaderBytes = 100'000'000;
constexpr uint64_t kMostKeys = 4096;
constexpr uint64_t kMostTensors = 65536;
constexpr uint64_t kMostArrayItems = 1 << 22;  // In all the arrays together. Gemma's vocabulary takes a third of this.
constexpr uint64_t kLargestAxis = 1 << 24;
constexpr uint64_t kUsualAlignment = 32;

// Reads the header's values in order, a piece of the file at a time.
class HeaderReader {
 public:
  explicit HeaderReader(const formats::WeightsFile& file) : file_(file) {}

  uint64_t position() const { return position_; }
  uint64_t checksum() const { return graft::checksum(std::string_view(buffer_).substr(0, position_)); }

  template <class T>
  T number() {
    std::array<char, sizeof(T)> bytes{};
    std::copy_n(take(sizeof(T)).begin(), sizeof(T), bytes.begin());
    return std::bit_cast<T>(bytes);
  }

  uint64_t count(uint64_t most, std::string_view what) {
    const auto value = number<uint64_t>();
    if (value > most) throw InputError("{}: has {} {}, past the limit of {}", file_.name(), value, what, most);
    return value;
  }

  // Bytes that aren't UTF-8 become U+FFFD.
  std::string text() {
    const Json raw = take(number<uint64_t>());
    return Json::parse(raw.dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
  }

  Json value(uint32_t type, bool in_array = false) {
    const auto finite = [](double real) { return std::isfinite(real) ? Json(real) : Json(); };
    switch (type) {
      case 0:
        return number<uint8_t>();
      case 1:
        return number<int8_t>();
      case 2:
        return number<uint16_t>();
      case 3:
        return number<int16_t>();
      case 4:
        return number<uint32_t>();
      case 5:
        return number<int32_t>();
      case 6:
        return finite(number<float>());
      case 7:
        return number<uint8_t>() != 0;
      case 8:
        return text();
      case 10:
        return number<uint64_t>();
      case 11:
        return number<int64_t>();
      case 12:
        return finite(number<double>());
      default:
        break;
    }
    if (type != 9 || in_array)
      throw InputError("{}: has metadata of the unknown type {}; it is damaged", file_.name(), type);
    const auto item_type = number<uint32_t>();
    const uint64_t items = count(kMostArrayItems - items_read_, "more items in its arrays");
    items_read_ += items;
    Json array = Json::array();
    for (uint64_t i = 0; i < items; ++i) array.push_back(value(item_type, /*in_array=*/true));
    return array;
  }

 private:
  std::string_view take(uint64_t bytes) {
    constexpr uint64_t kPiece = 1 << 20;
    if (bytes > file_.size() - position_) throw InputError("{}: is truncated; download or copy it again", file_.name());
    if (position_ + bytes > kMostHeaderBytes)
      throw InputError("{}: its header is past the limit of {} bytes", file_.name(), kMostHeaderBytes);
    if (position_ + bytes > buffer_.size()) buffer_ += file_.read(buffer_.size(), std::max(bytes, kPiece));
    return std::string_view(buffer_).substr(std::exchange(position_, position_ + bytes), bytes);
  }

  const formats::WeightsFile& file_;
  std::string buffer_;
  uint64_t position_ = 0;
  uint64_t items_read_ = 0;
};

struct Entry {
  std::string name;
  std::vector<int64_t> shape;
  uint32_t type = 0;
  uint64_t offset = 0;
};

Entry read_entry(HeaderReader& reader, const std::string& file) {
  Entry entry{reader.text()};
  const auto axes = reader.number<uint32_t>();
  if (axes < 1 || axes > GGML_MAX_DIMS)
    throw InputError("{}: tensor {} has {} axes; it is damaged", file, entry.name, axes);
  for (uint32_t axis = 0; axis < axes; ++axis) {
    const auto extent = reader.number<uint64_t>();
    if (extent == 0 || extent > kLargestAxis)
      throw InputError("{}: tensor {} has an impossible shape", file, entry.name);
    entry.shape.insert(entry.shape.begin(), static_cast<int64_t>(extent));
  }
  entry.type = reader.number<uint32_t>();
  entry.offset = reader.number<uint64_t>();
  return entry;
}

std::optional<at::ScalarType> dense_type(uint32_t type) {
  if (type == GGML_TYPE_F32) return at::kFloat;
  if (type == GGML_TYPE_F16) return at::kHalf;
  if (type == GGML_TYPE_BF16) return at::kBFloat16;
  return std::nullopt;
}

std::shared_ptr<const kernels::RowEncoding> encoding_of(uint32_t type, const std::string& place) {
  const ggml_type_traits* traits =
      type < GGML_TYPE_COUNT ? ggml_get_type_traits(static_cast<ggml_type>(type)) : nullptr;
  if (traits == nullptr || traits->to_float == nullptr)
    throw InputError("{} has type {}, which ggml can't expand; take another quantisation, such as Q4_K_M", place, type);
  std::string name = traits->type_name;
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  kernels::RowEncoding encoding{kernels::RowEncoding::Kind::kGgml, std::move(name), traits->blck_size,
                                static_cast<int64_t>(traits->type_size), traits->to_float};
  using enum kernels::RowEncoding::GgmlType;
  for (const auto& [theirs, ours] : {std::pair(GGML_TYPE_Q4_0, kQ4_0),
                                     {GGML_TYPE_Q5_0, kQ5_0},
                                     {GGML_TYPE_Q8_0, kQ8_0},
                                     {GGML_TYPE_Q4_K, kQ4_K},
                                     {GGML_TYPE_Q5_K, kQ5_K},
                                     {GGML_TYPE_Q6_K, kQ6_K}}) {
    if (type == theirs) encoding.ggml_type = ours;
  }
  return std::make_shared<const kernels::RowEncoding>(std::move(encoding));
}

// `unclaimed` is the number of the data's bytes that no earlier tensor has used.
GgufTensor map_tensor(const formats::WeightsFile& file, const Entry& entry, uint64_t data_start, uint64_t& unclaimed) {
  const std::string place = fmt::format("{}: tensor {}", file.name(), entry.name);
  const std::optional<at::ScalarType> type = dense_type(entry.type);
  const auto encoding = type ? nullptr : encoding_of(entry.type, place);
  const int64_t columns = entry.shape.back();
  if (encoding && columns % encoding->block_values != 0)
    throw InputError("{} has rows of {} values, which aren't whole blocks of {}", place, columns, encoding->name);
  const int64_t width = encoding ? encoding->byte_of(columns) : columns;
  const uint64_t row_bytes = width * at::elementSize(type.value_or(at::kByte));
  uint64_t bytes = row_bytes;
  for (const int64_t extent : std::span(entry.shape).first(entry.shape.size() - 1)) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) throw InputError("{} has an impossible shape", place);
  }
  const uint64_t data_size = file.size() - data_start;
  if (entry.offset > data_size || bytes > data_size - entry.offset)
    throw InputError("{} ends past the end of the file: it is truncated; download or copy it again", place);
  // Without this check, overlapping tensors in a small file could take any amount of memory.
  if (bytes > unclaimed) throw InputError("{} shares its bytes with other tensors; the file is damaged", place);
  unclaimed -= bytes;
  const auto rows = static_cast<int64_t>(bytes / row_bytes);
  const Tensor values = file.tensor(data_start + entry.offset, {rows, width}, type.value_or(at::kByte));
  return {entry.shape, {.values = values, .out = rows, .in = columns, .encoding = encoding}};
}

}  // namespace

Settings GgufFile::settings_under(const std::string& prefix) const {
  Json found = Json::object();
  for (const auto& [key, value] : metadata.items()) {
    if (key.starts_with(prefix + ".")) found[key.substr(prefix.size() + 1)] = value;
  }
  return {std::move(found), fmt::format("{}: {}", name, prefix)};
}

GgufFile read_gguf(const fs::path& path) {
  const auto file = std::make_shared<const formats::WeightsFile>(path);
  GgufFile gguf{.name = file->name(), .metadata = Json::object()};
  if (file->read(0, 4) != "GGUF") throw InputError("{}: is not a GGUF file", gguf.name);
  HeaderReader reader(*file);
  reader.number<uint32_t>();
  if (const auto version = reader.number<uint32_t>(); version != 2 && version != 3)
    throw InputError("{}: has GGUF version {}; little-endian files of versions 2 and 3 are supported", gguf.name,
                     version);
  const uint64_t tensors = reader.count(kMostTensors, "tensors");
  for (uint64_t keys = reader.count(kMostKeys, "keys"); keys > 0; --keys) {
    const std::string key = reader.text();
    if (gguf.metadata.contains(key)) throw InputError("{}: has the key {} twice", gguf.name, key);
    gguf.metadata[key] = reader.value(reader.number<uint32_t>());
  }
  std::vector<Entry> entries;
  while (entries.size() < tensors) entries.push_back(read_entry(reader, gguf.name));
  gguf.header_checksum = reader.checksum();

  // ggml reads the fields of a block as aligned numbers.
  const Settings general = gguf.settings_under("general");
  const int64_t alignment = general.size("alignment", kUsualAlignment);
  general.require(alignment % 8 == 0, "alignment", "a multiple of 8");
  const uint64_t data_start =
      std::min<uint64_t>(kernels::round_up(static_cast<int64_t>(reader.position()), alignment), file->size());
  uint64_t unclaimed = file->size() - data_start;
  for (const Entry& entry : entries) {
    if (entry.offset % alignment != 0)
      throw InputError("{}: tensor {} is misaligned; the file is damaged", gguf.name, entry.name);
    if (!gguf.tensors.emplace(entry.name, map_tensor(*file, entry, data_start, unclaimed)).second)
      throw InputError("{}: has the tensor {} twice", gguf.name, entry.name);
  }
  return gguf;
}

}  // namespace graft::importing
