// LibTorch's own pickler tags a dict with a function that weights_only refuses, so the pickle is written here.
#include "formats/torch_save.h"

#include <caffe2/serialize/inline_container.h>

#include <bit>

namespace graft::formats {
namespace {

// These functions encode values in pickle's protocol 2.
template <class Integer>
std::string bytes_of(Integer value) {
  return {std::bit_cast<std::array<char, sizeof value>>(value).data(), sizeof value};
}
std::string integer(int64_t value) { return "\x8a\x08" + bytes_of(value); }
std::string text(const std::string& value) { return "X" + bytes_of(static_cast<uint32_t>(value.size())) + value; }
std::string global(const std::string& module, const std::string& name) { return "c" + module + "\n" + name + "\n"; }
std::string tuple(const std::string& items) { return "(" + items + "t"; }
std::string call(const std::string& function, const std::string& arguments) {
  return function + tuple(arguments) + "R";
}

std::string integers(at::IntArrayRef values) {
  std::string items;
  for (const int64_t value : values) items += integer(value);
  return tuple(items);
}

std::string pickled(const Tensor& tensor, const std::string& record) {
  constexpr const char* kFalse = "\x89";
  const std::string storage =
      tuple(text("storage") + global("torch", "FloatStorage") + text(record) + text("cpu") + integer(tensor.numel())) +
      "Q";
  return call(global("torch._utils", "_rebuild_tensor_v2"), storage + integer(0) + integers(tensor.sizes()) +
                                                                integers(tensor.strides()) + kFalse +
                                                                call(global("collections", "OrderedDict"), ""));
}

}  // namespace

void torch_save(const fs::path& path, const NamedTensors& tensors) {
  AtomicFile file(path);
  // An exception can't pass through the zip library, which is C, or the archive's destructor, so it is stored here.
  std::exception_ptr failure;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
    try {
      if (!failure) file.write({static_cast<const char*>(bytes), size});
    } catch (const Error&) {
      failure = std::current_exception();
    }
    return size;
  });
  std::string pickle = "\x80\x02}";
  int count = 0;
  for (const auto& [name, tensor] : tensors) {
    const Tensor plain = data_of(tensor).cpu().to(at::kFloat).contiguous();
    const std::string record = std::to_string(count++);
    archive.writeRecord("data/" + record, plain.data_ptr(), plain.nbytes());
    pickle += text(name) + pickled(plain, record) + "s";
  }
  pickle += ".";
  archive.writeRecord("data.pkl", pickle.data(), pickle.size());
  archive.writeEndOfFile();
  if (failure) std::rethrow_exception(failure);
  file.commit();
}

}  // namespace graft::formats
