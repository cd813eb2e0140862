// GGUF, llama.cpp's container: metadata, a list of tensors, then their data.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/files.h"
#include "ops/tensor.h"

namespace graft::formats {

// The values are ggml's type ids.
enum class GgufType : uint32_t { kF32 = 0, kF16 = 1, kQ8 = 8, kBF16 = 30 };

using GgufValue = std::variant<bool, uint32_t, float, std::string, std::vector<int32_t>, std::vector<float>,
                               std::vector<std::string>>;
using GgufMetadata = std::map<std::string, GgufValue>;

struct GgufTensor {
  std::string name;
  std::vector<int64_t> shape;  // The shape is in row-major order.
  GgufType type;               // f16 replaces Q8_0 if a row is not a whole number of Q8_0 blocks.
};

// Returns the values that llama.cpp would read back after writing them in `type`. Their dtype is some float type.
Tensor gguf_round_trip(const Tensor& values, GgufType type);

// Streams the tensors, so that only one need be in memory. The file appears on commit().
class GgufWriter {
 public:
  GgufWriter(const fs::path& path, const GgufMetadata& metadata, std::vector<GgufTensor> tensors);

  // Appends whole rows to the current tensor. A value that its type can't hold is an InputError.
  void append(std::span<const float> rows);
  void commit();

 private:
  AtomicFile file_;
  std::vector<GgufTensor> tensors_;
  size_t current_ = 0;
  int64_t appended_ = 0;  // The number of values of the current tensor that have been written.
};

}  // namespace graft::formats
