// What a slot does to a tensor. slots.cpp says which slots a model has.
#include "export/gguf/slots.h"

namespace graft::exporting::gguf {

Tensor Slot::arrange(const Tensor& rows) const {
  Tensor values = offset == 0 ? rows : rows + offset;
  if (scales.defined()) values = values * (values.dim() == 1 ? scales : scales.unsqueeze(1));
  if (negated_exp) values = -values.exp();
  return outputs.defined() ? values.index_select(0, outputs) : values;
}

Tensor Slot::arrange_inputs(const Tensor& columns) const {
  if (runs.empty()) return columns;
  return columns.unflatten(1, {std::ssize(runs), -1}).index_select(1, at::tensor(runs)).flatten(1);
}

Tensor Slot::in_file(const Tensor& tensor) const {
  Tensor values = arrange_inputs(arrange(transposed && tensor.dim() == 2 ? tensor.t() : tensor));
  if (groups > 0) values = values.unflatten(0, {groups, -1});
  return transposes_groups ? values.transpose(1, 2) : values;
}

std::vector<int64_t> Slot::shape_in_file(std::vector<int64_t> shape) const {
  if (shape.size() == 3) shape.erase(shape.begin() + 1);  // A depthwise convolution is [channels, 1, taps].
  if (transposed) std::ranges::reverse(shape);
  if (outputs.defined()) shape[0] = outputs.numel();
  if (groups == 0) return shape;
  shape[0] /= groups;
  shape.insert(shape.begin(), groups);
  if (transposes_groups) std::swap(shape[1], shape[2]);
  return shape;
}

std::vector<Slot> slots_for(const Slots& slots, const std::string& tensor) {
  const size_t ending = slots.contains(tensor) ? tensor.size() : tensor.rfind('.');
  std::vector<Slot> found;
  for (auto [each, end] = slots.equal_range(tensor.substr(0, ending)); each != end; ++each)
    found.emplace_back(each->second).name += tensor.substr(ending);
  TORCH_INTERNAL_ASSERT(!found.empty(), tensor);
  return found;
}

void append(formats::GgufWriter& writer, const Tensor& rows) {
  constexpr int64_t kRowsAtOnce = 4096;  // A large table in 16 bits is never in f32 all at once.
  for (const Tensor& some : data_of(rows).reshape({-1, rows.size(-1)}).split(kRowsAtOnce)) {
    const Tensor plain = some.to(at::kCPU, at::kFloat).contiguous();
    writer.append({plain.const_data_ptr<float>(), static_cast<size_t>(plain.numel())});
  }
}

}  // namespace graft::exporting::gguf
