// CudaBackend's linear layer with LoRA, by the formulas of ops/cpu/linear.cpp. cuBLAS writes each product straight into
// its columns of the result. The adapter's low-rank product runs first and the base product accumulates onto it,
// because the base product is compute-bound and can hide the extra read.
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"

namespace graft::ops::cuda {

struct CudaBackend::SavedLinear {
  // Adapters with the same input and scale. Their A matrices are stacked, so that one product reads the input for all.
  struct Stack {
    Tensor a, u;
    double scale = 1;
    size_t first_part = 0;
    Activation::Recipe input;  // Recomputes the adapters' input. Empty if that is x.
    bool input_needs_gradient = false;
  };

  struct Part {
    Weight weight;
    Range columns;
    const LinearOverlap* overlap = nullptr;
    Tensor b;  // Undefined without an adapter.
    size_t stack = 0;
    Range rank;  // This part's rows of the stack's A, which are also its columns of u.
  };

  Activation::Recipe x;
  bool x_needs_gradient = false;
  std::vector<Stack> stacks;
  std::vector<Part> parts;
};

namespace {

constexpr int64_t kPieceColumns = 32;  // Keeps each piece's rows aligned for the tensor cores.

// The autograd inputs are x and then these four for each part.
enum Input { kWeight, kA, kB, kAdapterInput, kInputsInPart };

Tensor columns_of(const Tensor& matrix, Range columns) { return matrix.narrow(1, columns.first, columns.count); }

// Accumulates products into uninitialised memory: the first overwrites it, and the later ones add to it.
class ProductSum {
 public:
  explicit ProductSum(Tensor sum) : sum_(std::move(sum)) {}

  const Tensor& add(const Tensor& a, const Tensor& b, double scale = 1) {
    return sum_.addmm_(a, b, /*beta=*/std::exchange(beta_, 1), /*alpha=*/scale);
  }

 private:
  Tensor sum_;
  int beta_ = 0;
};

}  // namespace

Tensor CudaBackend::wide_product(const Tensor& a, const Tensor& b) const {
  if (a.size(1) == 0) return a.new_zeros({a.size(0), b.size(1)}, at::kFloat);
  return a.scalar_type() == at::kFloat ? a.mm(b) : platform_->wide_product(a, b);
}

void CudaBackend::add_product(const Tensor& sum, const Tensor& a, const Tensor& b) const {
  const int64_t step = std::max<int64_t>(scratch_.gradient_bytes / sum.element_size() / sum.size(1), 1);
  for (int64_t row = 0; row < sum.size(0); row += step)
    sum.slice(0, row, row + step).add_(wide_product(a.slice(0, row, row + step), b));
}

Tensor CudaBackend::linear(const Activation& x, const std::vector<LinearPart>& parts) const {
  if (!has(Operation::kLinear)) return Backend::linear(x, parts);
  const Tensor in = data_of(x.value);
  const at::ScalarType type = in.scalar_type();
  SavedLinear saved{x.keep(), needs_gradient(x.value)};
  std::vector<Tensor> inputs = {x.value};
  std::vector<std::vector<Tensor>> stacked;
  int64_t width = 0;
  int64_t rank = 0;
  for (const LinearPart& part : parts) {
    inputs.insert(inputs.end(),
                  {part.weight.values, part.a, part.b, part.adapter_input ? part.adapter_input->value : Tensor()});
    auto& kept = saved.parts.emplace_back(SavedLinear::Part{part.weight, {width, part.weight.out}, part.overlap});
    width += part.weight.out;
    if (!part.a.defined()) continue;
    if (stacked.empty() || part.adapter_input || saved.stacks.back().input || part.scale != saved.stacks.back().scale) {
      saved.stacks.push_back({.scale = part.scale,
                              .first_part = saved.parts.size() - 1,
                              .input = part.adapter_input ? part.adapter_input->keep() : Activation::Recipe(),
                              .input_needs_gradient = needs_gradient(inputs.back())});
      stacked.emplace_back();
      rank = 0;
    }
    stacked.back().push_back(data_of(part.a));
    kept.b = data_of(part.b).to(type);
    kept.stack = stacked.size() - 1;
    kept.rank = {rank, part.a.size(0)};
    rank += part.a.size(0);
  }
  for (size_t i = 0; i < stacked.size(); ++i) {
    SavedLinear::Stack& stack = saved.stacks[i];
    stack.a = (stacked[i].size() == 1 ? stacked[i][0] : at::cat(stacked[i])).to(type);
    const Tensor input = stack.input ? data_of(parts[stack.first_part].adapter_input->value) : in;
    stack.u = ProductSum(in.new_empty({in.size(0), stack.a.size(0)})).add(input, stack.a.t(), stack.scale);
  }

  const Tensor y = in.new_empty({in.size(0), width});
  for (const SavedLinear::Part& part : saved.parts) {
    const Tensor matrix = matrix_of(part.weight, type);
    const auto compute = [&](int64_t first, const Tensor& into) {
      ProductSum sum(into);
      if (part.b.defined())
        sum.add(columns_of(saved.stacks[part.stack].u, part.rank), part.b.narrow(0, first, into.size(1)).t());
      return sum.add(in, matrix.narrow(0, first, into.size(1)).t());
    };
    if (part.overlap == nullptr || part.overlap->pieces == 1 || parts.size() > 1) {
      compute(0, columns_of(y, part.columns));
      continue;
    }
    const int64_t step = kernels::round_up(kernels::ceil_div(width, part.overlap->pieces), kPieceColumns);
    for (int64_t first = 0; first < width; first += step) {
      const Tensor columns = y.slice(1, first, first + step);
      part.overlap->on_piece(compute(first, same_shape(columns)), columns);
    }
  }
  return differentiable(
      y, inputs, [this, saved = std::move(saved)](const Tensor& d_y) { return linear_backward(plain(d_y), saved); });
}

std::vector<Tensor> CudaBackend::linear_backward(const Tensor& d_y, const SavedLinear& saved) const {
  const auto new_d_input = [&] { return d_y.new_empty({d_y.size(0), saved.parts[0].weight.in}); };
  std::vector<Tensor> gradients(1 + kInputsInPart * saved.parts.size());
  const auto gradient = [&](size_t part, Input input) -> Tensor& {
    return gradients[1 + kInputsInPart * part + input];
  };
  if (saved.x_needs_gradient) gradients[0] = new_d_input();
  ProductSum d_x(gradients[0]);
  Tensor recomputed_x;
  const auto x = [&] { return recomputed_x.defined() ? recomputed_x : recomputed_x = saved.x(); };

  for (size_t index = 0; index < saved.stacks.size(); ++index) {
    const SavedLinear::Stack& stack = saved.stacks[index];
    const auto for_own_parts = [&](const auto& visit) {
      for (size_t i = 0; i < saved.parts.size(); ++i) {
        if (saved.parts[i].b.defined() && saved.parts[i].stack == index) visit(i, saved.parts[i]);
      }
    };
    const Tensor d_u = same_shape(stack.u);
    for_own_parts([&](size_t i, const SavedLinear::Part& part) {
      const Tensor d_out = columns_of(d_y, part.columns);
      ProductSum(columns_of(d_u, part.rank)).add(d_out, part.b, stack.scale);
      gradient(i, kB) = wide_product(d_out.t(), columns_of(stack.u, part.rank));
    });
    const Tensor d_a = wide_product(d_u.t(), stack.input ? stack.input() : x());
    for_own_parts([&](size_t i, const SavedLinear::Part& part) {
      gradient(i, kA) = d_a.narrow(0, part.rank.first, part.rank.count);
    });
    if (stack.input_needs_gradient) gradient(stack.first_part, kAdapterInput) = d_u.mm(stack.a);
    if (!stack.input && saved.x_needs_gradient) d_x.add(d_u, stack.a);
  }

  for (size_t i = 0; i < saved.parts.size(); ++i) {
    const auto& [weight, columns, overlap, b, stack, rank] = saved.parts[i];
    const Tensor d_out = columns_of(d_y, columns);
    if (saved.x_needs_gradient) d_x.add(d_out, matrix_of(weight, d_y.scalar_type()));
    if (!weight.values.requires_grad()) continue;
    const Tensor left = (weight.transposed ? x() : d_out).t();
    const Tensor right = weight.transposed ? d_out : x();
    if (const Tensor sum = gradient_buffer(weight.values); !sum.defined()) {
      gradient(i, kWeight) = wide_product(left, right);
    } else if (overlap != nullptr && overlap->postpone) {
      overlap->postpone([this, sum, left, right] { add_product(sum, left, right); });
    } else {
      add_product(sum, left, right);
    }
  }
  return gradients;
}

}  // namespace graft::ops::cuda
