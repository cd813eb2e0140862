// This writes version 3 of GGUF. Numbers are little-endian, and a string or an array opens with its 64-bit length.
#include "formats/gguf.h"

#include <ATen/Parallel.h>

#include <bit>
#include <cmath>

#include "base/spelling.h"
#include "kernels/types.h"

namespace graft::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kVersion = 3;
constexpr int64_t kAlignment = 32;
constexpr size_t kChunk = 1 << 20;  // The number of values that are converted at a time.
constexpr float kLargestHalf = 65504;

// value = scale * code
struct Q8Block {
  static constexpr int64_t kValues = 32;
  static constexpr float kLargestCode = 127;

  c10::Half scale;
  std::array<int8_t, kValues> codes;
};
static_assert(sizeof(Q8Block) == 34);

constexpr uint32_t tag_of(uint32_t /*value*/) { return 4; }
constexpr uint32_t tag_of(int32_t /*value*/) { return 5; }
constexpr uint32_t tag_of(float /*value*/) { return 6; }
constexpr uint32_t tag_of(bool /*value*/) { return 7; }
constexpr uint32_t tag_of(const std::string& /*value*/) { return 8; }
template <class T>
constexpr uint32_t tag_of(const std::vector<T>& /*value*/) {
  return 9;
}

template <class T>
void put(std::string& bytes, const T& number) {
  bytes.append(std::bit_cast<std::array<char, sizeof(T)>>(number).data(), sizeof(T));
}

void put(std::string& bytes, const std::string& text) {
  put(bytes, uint64_t{text.size()});
  bytes += text;
}

template <class T>
void put(std::string& bytes, const std::vector<T>& items) {
  put(bytes, tag_of(T()));
  put(bytes, uint64_t{items.size()});
  for (const T& item : items) put(bytes, item);
}

int64_t values_in(const GgufTensor& tensor) { return c10::multiply_integers(tensor.shape); }

int64_t bytes_in(const GgufTensor& tensor) {
  if (tensor.type == GgufType::kQ8) return values_in(tensor) / Q8Block::kValues * int64_t{sizeof(Q8Block)};
  return values_in(tensor) * (tensor.type == GgufType::kF32 ? 4 : 2);
}

std::string padding_after(int64_t bytes) {
  std::string zeros(kernels::round_up(bytes, kAlignment) - bytes, '\0');
  return zeros;
}

std::string header_of(const GgufMetadata& metadata, const std::vector<GgufTensor>& tensors) {
  std::string bytes = "GGUF";
  put(bytes, kVersion);
  put(bytes, uint64_t{tensors.size()});
  put(bytes, uint64_t{metadata.size()});
  for (const auto& [key, value] : metadata) {
    put(bytes, key);
    std::visit(
        [&](const auto& held) {
          put(bytes, tag_of(held));
          put(bytes, held);
        },
        value);
  }
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors) {
    put(bytes, tensor.name);
    put(bytes, static_cast<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) put(bytes, tensor.shape[axis]);
    put(bytes, tensor.type);
    put(bytes, offset);
    offset += kernels::round_up(bytes_in(tensor), kAlignment);
  }
  return bytes + padding_after(static_cast<int64_t>(bytes.size()));
}

void check_range(const Tensor& values, const GgufTensor& tensor) {
  const auto largest = values.abs().max().item<float>();
  if (!std::isfinite(largest)) throw InputError("tensor {} holds a value that is not finite", tensor.name);
  if ((tensor.type == GgufType::kF16 && largest > kLargestHalf) ||
      (tensor.type == GgufType::kQ8 && largest > kLargestHalf * Q8Block::kLargestCode)) {
    throw InputError("tensor {} holds {:g}, which overflows {}; use {}", tensor.name, largest,
                     tensor.type == GgufType::kF16 ? "fp16" : "q8_0", spell("dtype", "bf16"));
  }
}

// As ggml does: the codes come from the scale before it is rounded to f16, and a half rounds away from zero.
Q8Block quantize(const float* values) {
  float largest = 0;
  for (int64_t i = 0; i < Q8Block::kValues; ++i) largest = std::max(largest, std::abs(values[i]));
  const float scale = largest / Q8Block::kLargestCode;
  const float inverse = std::isnormal(scale) ? 1 / scale : 0;
  Q8Block block{.scale = scale};
  for (int64_t i = 0; i < Q8Block::kValues; ++i) {
    // std::round would be a function call. Adding 0.5 would round 0.49999997 up to 1, so the float just below 0.5 is
    // added.
    const float scaled = values[i] * inverse;
    block.codes[i] = static_cast<int8_t>(scaled + std::copysign(0x1.fffffep-2F, scaled));
  }
  return block;
}

Tensor encode(const Tensor& values, GgufType type) {
  if (type == GgufType::kF32) return values;
  if (type != GgufType::kQ8) return values.to(type == GgufType::kF16 ? at::kHalf : at::kBFloat16);
  const int64_t count = values.numel() / Q8Block::kValues;
  Tensor bytes = at::empty({count, sizeof(Q8Block)}, at::kByte);
  auto* blocks = static_cast<Q8Block*>(bytes.data_ptr());
  const float* first = values.const_data_ptr<float>();
  at::parallel_for(0, count, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) blocks[i] = quantize(first + i * Q8Block::kValues);
  });
  return bytes;
}

GgufType fitting_type(GgufType type, int64_t row_length) {
  return type == GgufType::kQ8 && row_length % Q8Block::kValues != 0 ? GgufType::kF16 : type;
}

}  // namespace

Tensor gguf_round_trip(const Tensor& values, GgufType type) {
  type = fitting_type(type, values.size(-1));
  Tensor encoded = encode(values.to(at::kFloat).contiguous(), type);
  if (type != GgufType::kQ8) return encoded;
  constexpr int64_t kScaleBytes = sizeof(c10::Half);
  const Tensor scales = encoded.slice(1, 0, kScaleBytes).contiguous().view(at::kHalf).to(at::kFloat);
  return encoded.slice(1, kScaleBytes).view(at::kChar).to(at::kFloat).mul_(scales).view(values.sizes());
}

GgufWriter::GgufWriter(const fs::path& path, const GgufMetadata& metadata, std::vector<GgufTensor> tensors)
    : file_(path), tensors_(std::move(tensors)) {
  for (GgufTensor& tensor : tensors_) tensor.type = fitting_type(tensor.type, tensor.shape.back());
  file_.write(header_of(metadata, tensors_));
}

void GgufWriter::append(std::span<const float> rows) {
  const GgufTensor& tensor = tensors_.at(current_);
  appended_ += std::ssize(rows);
  TORCH_INTERNAL_ASSERT(rows.size() % tensor.shape.back() == 0 && appended_ <= values_in(tensor));
  for (size_t first = 0; first < rows.size(); first += kChunk) {
    const auto chunk = rows.subspan(first, std::min(kChunk, rows.size() - first));
    const Tensor values = at::from_blob(const_cast<float*>(chunk.data()), {std::ssize(chunk)}, at::kFloat);
    check_range(values, tensor);
    const Tensor encoded = encode(values, tensor.type);
    file_.write({static_cast<const char*>(encoded.const_data_ptr()), encoded.nbytes()});
  }
  if (appended_ < values_in(tensor)) return;
  file_.write(padding_after(bytes_in(tensor)));
  ++current_;
  appended_ = 0;
}

void GgufWriter::commit() {
  TORCH_INTERNAL_ASSERT(current_ == tensors_.size());
  file_.commit();
}

}  // namespace graft::formats
