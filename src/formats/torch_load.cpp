// In both formats a pickle describes each tensor as a strided view of a storage, and names the storage by a key.
// A zip archive has the pickle in FOLDER/data.pkl, and each storage in FOLDER/data/KEY.
// The legacy format is five pickles (a magic number, a version, the system, the dict, the storages' keys) and then each
// storage, as a 64-bit count of its elements and their bytes.
#include "formats/torch_load.h"

#include <ranges>

#include "formats/pickle.h"
#include "formats/zip_directory.h"

namespace graft::formats {
namespace {

constexpr std::string_view kRebuildTensor = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kRebuildParameter = "torch._utils._rebuild_parameter";
constexpr std::string_view kRebuildParameterWithState = "torch._utils._rebuild_parameter_with_state";

constexpr std::pair<std::string_view, at::ScalarType> kStorageTypes[] = {
    {"torch.FloatStorage", at::kFloat},   {"torch.BFloat16Storage", at::kBFloat16}, {"torch.HalfStorage", at::kHalf},
    {"torch.DoubleStorage", at::kDouble}, {"torch.LongStorage", at::kLong},         {"torch.IntStorage", at::kInt},
    {"torch.ShortStorage", at::kShort},   {"torch.CharStorage", at::kChar},         {"torch.ByteStorage", at::kByte},
    {"torch.BoolStorage", at::kBool}};

class StateDictReader {
 public:
  explicit StateDictReader(const fs::path& path) : file_(std::make_shared<const WeightsFile>(path)) {
    for (const auto& [name, type] : kStorageTypes) allowed_globals_.push_back(name);
  }

  NamedTensors read() {
    constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    const std::string start = file_->read(0, 32);
    if (start.starts_with("PK\3\4")) {
      read_archive();
    } else if (start.starts_with('\x80') && start.find(kLegacyMagic) != std::string::npos) {
      read_legacy();
    } else {
      throw InputError("{}: is truncated or was not written by torch.save; download or copy it again", file_->name());
    }
    NamedTensors tensors;
    for (const auto& [name, view] : views_) tensors[name] = load(name, view);
    return tensors;
  }

 private:
  using Object = Pickle::Object;
  using Kind = Object::Kind;

  static constexpr uint64_t kMostPickleBytes = 16 << 20;
  static constexpr size_t kLongestName = 1024;
  static constexpr size_t kMostDimensions = 16;
  // Tied weights share their bytes, so the tensors together may be larger than the file, but only by this factor.
  static constexpr uint64_t kMostSharing = 8;

  // Its offset and strides count elements.
  struct View {
    std::string storage;
    at::ScalarType type = at::kFloat;
    int64_t offset = 0;
    std::vector<int64_t> shape, strides;

    bool operator<(const View& other) const {
      return std::tie(storage, type, offset, shape, strides) <
             std::tie(other.storage, other.type, other.offset, other.shape, other.strides);
    }
  };

  void require(bool holds) const {
    if (!holds) throw InputError("{}: is truncated or damaged; download or copy it again", file_->name());
  }

  void read_archive() {
    const std::map<std::string, ZipEntry> entries = read_zip_directory(*file_);
    std::optional<ZipEntry> pickle;
    for (const auto& [path, entry] : entries) {
      const std::string name = path.substr(path.find('/') + 1);
      if (name == "data.pkl") pickle = entry;
      if (name.starts_with("data/")) storages_[name.substr(name.find('/') + 1)] = entry;
      if (name == "byteorder" && file_->read(entry.offset, 3) == "big")
        throw InputError("{}: was saved on a big-endian machine; convert it to safetensors", file_->name());
    }
    if (!pickle) throw InputError("{}: is a zip archive, but not one that torch.save wrote", file_->name());
    const std::string bytes = file_->read(pickle->offset, std::min(pickle->size, kMostPickleBytes));
    std::string_view rest = bytes;
    collect_views(Pickle(rest, allowed_globals_, file_->name()).root());
  }

  void read_legacy() {
    const std::string bytes = file_->read(0, kMostPickleBytes);
    std::string_view rest = bytes;
    const auto next_pickle = [&] { return Pickle(rest, allowed_globals_, file_->name()); };
    for (int preamble = 0; preamble < 3; ++preamble) next_pickle();
    collect_views(next_pickle().root());
    const Pickle keys = next_pickle();

    std::map<std::string, uint64_t> element_sizes;
    for (const View& view : std::views::values(views_)) element_sizes[view.storage] = at::elementSize(view.type);
    uint64_t offset = bytes.size() - rest.size();
    for (const Object* key : sequence(keys.root())) {
      const auto element_size = element_sizes.find(text(*key));
      uint64_t count = 0;
      require(element_size != element_sizes.end() && file_->size() - offset >= sizeof count);
      file_->read_into(&count, offset, sizeof count);
      offset += sizeof count;
      require(count <= (file_->size() - offset) / element_size->second);
      storages_[element_size->first] = {offset, count * element_size->second};
      offset += count * element_size->second;
    }
  }

  const std::vector<const Object*>& sequence(const Object& object, size_t least_items = 0) const {
    require(object.kind == Kind::kSequence && object.items.size() >= least_items);
    return object.items;
  }

  std::string text(const Object& object) const {
    require(object.kind == Kind::kText && object.text.size() <= kLongestName);
    return std::string(object.text);
  }

  int64_t whole_number(const Object& object) const {
    require(object.kind == Kind::kInteger && object.integer >= 0 && object.integer <= 1LL << 40);
    return object.integer;
  }

  std::vector<int64_t> whole_numbers(const Object& object) const {
    require(sequence(object).size() <= kMostDimensions);
    std::vector<int64_t> numbers;
    numbers.reserve(object.items.size());
    for (const Object* item : object.items) numbers.push_back(whole_number(*item));
    return numbers;
  }

  void collect_views(const Object& dict) {
    constexpr size_t kMostTensors = 100'000;
    if (dict.kind != Kind::kDict) throw InputError("{}: doesn't hold a dict of tensors", file_->name());
    require(dict.items.size() / 2 <= kMostTensors);
    for (size_t i = 0; i < dict.items.size(); i += 2) {
      const std::string name = text(*dict.items[i]);
      const Object& value = *dict.items[i + 1];
      if (value.kind == Kind::kDict && !value.items.empty()) {
        throw InputError("{}: {:?} is a dict, as in a trainer's checkpoint; save only the model's state_dict()",
                         file_->name(), name);
      }
      // Plain values, such as a module's extra state, are not weights, and transformers ignores them too.
      if (value.kind == Kind::kCall) views_[name] = view_of(value);
    }
  }

  // _rebuild_parameter(tensor, ...), or
  // _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, backward_hooks[, metadata]).
  View view_of(const Object& value) const {
    const std::string_view function = value.items[0]->text;
    const bool is_parameter = function == kRebuildParameter || function == kRebuildParameterWithState;
    const Object& call = is_parameter ? *sequence(*value.items[1], 1)[0] : value;
    require(call.kind == Kind::kCall && call.items[0]->text == kRebuildTensor);
    const std::vector<const Object*>& arguments = sequence(*call.items[1], 6);
    // The metadata would mark a view as negated or conjugated.
    require(arguments[0]->kind == Kind::kPersistentId && (arguments.size() == 6 || arguments[6]->items.empty()));

    // ("storage", type, key, device, elements[, view]). Only PyTorch before 0.4 had views of storages.
    const std::vector<const Object*>& id = sequence(*arguments[0]->items[0], 5);
    const auto* type = std::ranges::find(kStorageTypes, id[1]->text, [](const auto& pair) { return pair.first; });
    require(type != std::end(kStorageTypes) && (id.size() == 5 || id[5]->kind == Kind::kNone));
    View view{text(*id[2]), type->second, whole_number(*arguments[1]), whole_numbers(*arguments[2]),
              whole_numbers(*arguments[3])};
    require(view.shape.size() == view.strides.size());
    return view;
  }

  Tensor load(const std::string& name, const View& view) {
    const auto fail = [&](std::string_view cause) {
      return InputError("{}: tensor {} {}; the file is damaged", file_->name(), name, cause);
    };
    const auto storage = storages_.find(view.storage);
    if (storage == storages_.end()) throw fail("has no storage");
    if (std::ranges::count(view.shape, 0) > 0) return at::empty({0}, view.type);

    int64_t elements = 1;
    int64_t span = 1;  // The number of storage elements from the tensor's first to its last.
    bool is_contiguous = true;
    for (size_t axis = view.shape.size(); axis-- > 0;) {
      is_contiguous &= view.shape[axis] == 1 || view.strides[axis] == elements;
      int64_t reach = 0;
      if (__builtin_mul_overflow(elements, view.shape[axis], &elements) ||
          __builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach) ||
          __builtin_add_overflow(span, reach, &span))
        throw fail("has an impossible shape");
    }
    const uint64_t element_size = at::elementSize(view.type);
    if (span > static_cast<int64_t>(storage->second.size / element_size) - view.offset)
      throw fail("reaches past its storage");
    const uint64_t cost = std::max(elements, span);
    if (cost > (kMostSharing * file_->size() - claimed_bytes_) / element_size)
      throw fail("shares its bytes with too many others");
    claimed_bytes_ += cost * element_size;

    Tensor& tensor = loaded_[view];  // Tied weights stay one tensor.
    if (tensor.defined()) return tensor;
    const uint64_t first_byte = storage->second.offset + view.offset * element_size;
    if (is_contiguous) return tensor = file_->tensor(first_byte, view.shape, view.type);
    const Tensor stored = at::empty({span}, view.type);
    file_->read_into(stored.data_ptr(), first_byte, stored.nbytes());
    return tensor = stored.as_strided(view.shape, view.strides).contiguous();
  }

  std::shared_ptr<const WeightsFile> file_;
  std::vector<std::string_view> allowed_globals_ = {kRebuildTensor, kRebuildParameter, kRebuildParameterWithState};
  std::map<std::string, View> views_;         // The key is the tensor's name.
  std::map<std::string, ZipEntry> storages_;  // The key is the storage's key in the pickle.
  std::map<View, Tensor> loaded_;
  uint64_t claimed_bytes_ = 0;
};

}  // namespace

NamedTensors torch_load(const fs::path& path) { return StateDictReader(path).read(); }

}  // namespace graft::formats
