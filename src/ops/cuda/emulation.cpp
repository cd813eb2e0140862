// The platform without a GPU: the kernels run over the emulated grid, and plain ATen replaces cuBLAS and flash
// attention.
#include "kernels/cuda/emulator.h"
#include "ops/cuda/backend.h"

namespace graft::ops::cuda {
namespace {

class EmulatedPlatform : public Platform {
 public:
  EmulatedPlatform() : Platform(at::kCPU, gpu::emulated_kernels()) {}

  std::string name() const override { return "an emulated grid"; }
  gpu::Stream stream() const override { return {&emulator_}; }

  // Reads the matrices as cuBLAS would, from their first values and the strides alone.
  void add_product(const WideProduct& product) const override {
    const auto matrices = [&](const WideProduct::Operand& x, int64_t rows, int64_t columns) {
      TORCH_CHECK(x.leading_dimension >= (x.is_transposed ? columns : rows));
      return x.values.as_strided(
          {product.batch, rows, columns},
          {x.batch_stride, x.is_transposed ? x.leading_dimension : 1, x.is_transposed ? 1 : x.leading_dimension});
    };
    const auto& [batch, m, n, k, a, b, c, scale] = product;
    matrices(c, m, n).add_(matrices(a, m, k).to(at::kFloat).bmm(matrices(b, k, n).to(at::kFloat)), scale);
  }

  // ATen has this product for the CPU too, where it checks all that a GPU does except for these.
  Tensor grouped_product(const Tensor& a, const Tensor& b, const Tensor& ends) const override {
    for (const Tensor& each : {a, b})
      TORCH_CHECK(each.element_size() == 2 && each.storage_offset() % 8 == 0 &&
                  (each.dim() == 2 || each.stride(0) % 8 == 0));
    return Platform::grouped_product(a, b, ends);
  }

  Flash::Result attend(const Flash& flash) const override {
    const Tensor out = nan_like(flash.q);
    const Tensor log_sums = out.new_full({out.size(1), out.size(0)}, NAN, at::kFloat);
    for_segments(flash, [&](const Tensor& scores, const auto& queries, const auto& keys) {
      queries.of(out).copy_(scores.softmax(2).bmm(keys.widened(flash.v)));
      log_sums.narrow(1, queries.first, queries.count).copy_(scores.logsumexp(2));
    });
    return {out, log_sums};
  }

  std::tuple<Tensor, Tensor, Tensor> attend_backward(const Flash& flash, const Flash::Result& result,
                                                     const Tensor& d_out) const override {
    TORCH_CHECK(!flash.key_counts.defined() && d_out.dtype() == flash.q.dtype());
    const Tensor d_q = nan_like(flash.q), d_k = nan_like(flash.k), d_v = nan_like(flash.v);
    const auto sum_over_group = [&](const Tensor& by_query_head) {
      return by_query_head.unflatten(0, {d_k.size(1), -1}).sum(1);
    };
    for_segments(flash, [&](const Tensor& scores, const auto& queries, const auto& keys) {
      const Tensor weights = (scores - result.log_sums.narrow(1, queries.first, queries.count).unsqueeze(2)).exp();
      const Tensor d_o = queries.widened(d_out);
      const Tensor mean = (d_o * queries.widened(result.out)).sum(2, true);
      const Tensor d_scores = weights * (d_o.bmm(keys.widened(flash.v).mT()) - mean) * flash.scale;
      queries.of(d_q).copy_(d_scores.bmm(keys.widened(flash.k)));
      keys.of(d_k).copy_(sum_over_group(d_scores.mT().bmm(queries.widened(flash.q))));
      keys.of(d_v).copy_(sum_over_group(weights.mT().bmm(d_o)));
    });
    return {d_q, d_k, d_v};
  }

 private:
  // The token range of one segment's queries or keys. Its methods return that range as [heads, tokens, size].
  struct Rows {
    int64_t first, count, query_heads;

    Tensor of(const Tensor& all) const { return all.narrow(0, first, count).transpose(0, 1); }
    Tensor widened(const Tensor& all) const {
      return of(all).to(at::kFloat).repeat_interleave(query_heads / all.size(1), 0);
    }
  };

  static Tensor nan_like(const Tensor& x) { return x.new_full(x.sizes(), NAN); }

  // Calls `visit` with each segment's masked scores. It rejects the inputs that flash attention rejects.
  static void for_segments(const Flash& flash,
                           const std::function<void(const Tensor&, const Rows&, const Rows&)>& visit) {
    for (const Tensor& each : {flash.q, flash.k, flash.v}) {
      TORCH_CHECK(each.element_size() == 2 && each.size(2) % 8 == 0 && each.size(2) <= 256 && each.stride(2) == 1);
      TORCH_CHECK(each.storage_offset() % 8 == 0 && each.stride(0) % 8 == 0 && each.stride(1) % 8 == 0);
    }
    const auto rows = [&](const Tensor& bounds, int64_t i) {
      const int32_t* at = bounds.data_ptr<int32_t>() + i;
      return Rows{at[0], at[1] - at[0], flash.q.size(1)};
    };
    for (int64_t i = 0; i + 1 < flash.query_bounds.numel(); ++i) {
      const Rows queries = rows(flash.query_bounds, i);
      Rows keys = rows(flash.key_bounds, i);
      if (flash.key_counts.defined()) keys.count = flash.key_counts.data_ptr<int32_t>()[i];
      TORCH_CHECK(queries.count <= flash.most_queries && keys.count <= flash.most_keys);
      const Tensor distance = at::arange(keys.count - queries.count, keys.count).unsqueeze(1) - at::arange(keys.count);
      const Tensor hidden = distance.lt(0).logical_or(distance.ge(flash.window > 0 ? flash.window : keys.count));
      const Tensor scores = queries.widened(flash.q).bmm(keys.widened(flash.k).mT()) * flash.scale;
      visit(scores.masked_fill(hidden, -INFINITY), queries, keys);
    }
  }

  mutable gpu::Emulator emulator_;
};

}  // namespace

std::shared_ptr<Platform> emulated_platform() { return std::make_shared<EmulatedPlatform>(); }

std::unique_ptr<Backend> make_emulated_backend(at::ScalarType type) {
  return make_checked_backend(emulated_platform(), type);
}

}  // namespace graft::ops::cuda
