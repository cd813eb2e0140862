// The gated delta rule, token by token. With a = e^g, a head's state S [key size, value size] goes
//   r = v - a Sᵀk        u = β r        S ← a S + k uᵀ        o = Sᵀq
// That takes fewer operations than the chunked form, which exists to give a GPU large products.
//
// The backward pass stores no states. With D the gradient of S, it makes three more sweeps of the same kind:
//   backward, over D:    D ← a' (D - k' dv'ᵀ) + q doᵀ, where ' marks the next token.   du = Dᵀk, dv = β du, dβ = du·r
//   backward, over Dᵀ:   the same D, now that dv is known.                              dk₁ = D u
//   forward, over Sᵀ:    the same S, now that u is known.                               dq = S do, dk₂ = -a S_before dv
// The transposed sweeps avoid sums across a vector's lanes. Then dk = dk₁ + dk₂, and the decay's gradient follows from
// the others: dg = dg' + q·dq - k·dk₁ + k·dk₂.
#include "kernels/cpu/recurrent/delta_rule.h"

#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/recurrent/delta_rule.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/recurrent/sweeps-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// One head's queries or keys, each scaled to the same length.
class Normalized {
 public:
  Normalized(const Context& context, ConstMatrix x, float length)
      : values_(context, x.rows, x.columns), factors_(x.rows), size_(x.columns), length_(length) {
    for (int64_t t = 0; t < x.rows; ++t) {
      factors_[t] = length / std::sqrt(dot(x.row(t), x.row(t), size_) + static_cast<float>(kHeadLengthEpsilon));
      scale_into(x.row(t), factors_[t], size_, values_.row(t));
    }
  }

  const float* row(int64_t t) const { return values_.row(t); }

  // With n = factor * x, d_x = factor * (d_n - n (n·d_n) / length²).
  void backward(const Scratch& d_normalized, Matrix d_x) const {
    for (int64_t t = 0; t < d_x.rows; ++t) {
      const float along = dot(row(t), d_normalized.row(t), size_) / (length_ * length_);
      scale_into(d_normalized.row(t), factors_[t], size_, d_x.row(t));
      add_into(row(t), -along * factors_[t], size_, d_x.row(t));
    }
  }

 private:
  Scratch values_;
  std::vector<float> factors_;
  int64_t size_;
  float length_;
};

// The work on one segment for one key head, and so for the value heads that share it.
class KeyHead {
 public:
  KeyHead(const Context& context, const DeltaRule& rule, const Segment& segment, int64_t index)
      : context_(context),
        rule_(rule),
        heads_(rule.heads),
        begin_(segment.begin),
        length_(segment.length),
        index_(index),
        q_(context, queries_in(rule.qkv), 1 / std::sqrt(static_cast<float>(heads_.key_size))),
        k_(context, keys_in(rule.qkv), 1) {}

  void forward(float* states, Matrix out, Matrix errors) const {
    for (int64_t head = first_value_head(); head < end_value_head(); ++head) {
      float* state = states == nullptr ? nullptr : states + head * heads_.key_size * heads_.value_size;
      forward_head(head, state, value_head_in(out, head), value_head_in(errors, head));
    }
  }

  void backward(ConstMatrix errors, ConstMatrix d_out, const DeltaRuleGradients& gradients) const {
    const Scratch d_q(context_, length_, heads_.key_size), d_k(context_, length_, heads_.key_size);
    d_q.zero();
    d_k.zero();
    for (int64_t head = first_value_head(); head < end_value_head(); ++head)
      backward_head(head, value_head_in(errors, head), value_head_in(d_out, head), gradients, d_q, d_k);
    q_.backward(d_q, queries_in(gradients.qkv));
    k_.backward(d_k, keys_in(gradients.qkv));
  }

 private:
  int64_t first_value_head() const { return index_ * (heads_.value / heads_.key); }
  int64_t end_value_head() const { return (index_ + 1) * (heads_.value / heads_.key); }
  template <class T>
  MatrixView<T> queries_in(MatrixView<T> qkv) const {
    return qkv.slice_rows(begin_, length_).slice_columns(index_ * heads_.key_size, heads_.key_size);
  }
  template <class T>
  MatrixView<T> keys_in(MatrixView<T> qkv) const {
    return queries_in(qkv.slice_columns(heads_.key_width(), heads_.key_width()));
  }
  template <class T>
  MatrixView<T> value_head_in(MatrixView<T> values, int64_t head) const {
    return values.slice_rows(begin_, length_).slice_columns(head * heads_.value_size, heads_.value_size);
  }
  template <class T>
  MatrixView<T> values_in(MatrixView<T> qkv, int64_t head) const {
    return value_head_in(qkv.slice_columns(2 * heads_.key_width(), heads_.value_width()), head);
  }
  float beta(int64_t t, int64_t head) const { return rule_.beta.row(begin_ + t)[head]; }
  // The last token has no next one. It stands in for it, with a decay of 0.
  int64_t next(int64_t t) const { return std::min(t + 1, length_ - 1); }

  // Returns a for each token, and then a 0.
  std::vector<float> decays(int64_t head) const {
    std::vector<float> all(length_ + 1);
    for (int64_t t = 0; t < length_; ++t) all[t] = std::exp(rule_.log_decay.row(begin_ + t)[head]);
    return all;
  }

  void forward_head(int64_t head, float* kept, Matrix out, Matrix errors) const {
    const ConstMatrix v = values_in(rule_.qkv, head);
    const std::vector<float> a = decays(head);
    const Scratch state(context_, heads_.key_size, kBlockColumns);
    for (int64_t first = 0; first < heads_.value_size; first += kBlockColumns) {
      const Columns columns(first, heads_.value_size);
      Block recalled = zero_block();  // Sᵀk, for the coming token's key.
      for (int64_t i = 0; i < heads_.key_size; ++i) {
        const Block values = kept == nullptr ? zero_block() : columns.load(kept + i * heads_.value_size);
        store_block(values, state.row(i));
        recalled = times_plus(k_.row(0)[i], values, recalled);
      }
      for (int64_t t = 0; t < length_; ++t) {
        const Block error = times_plus(-a[t], recalled, columns.load(v.row(t)));
        columns.store(error, errors.row(t));
        const OuterProduct update{k_.row(t), times(beta(t, head), error)};
        const auto read = update_and_read_twice(state, a[t], update, q_.row(t), k_.row(next(t)));
        columns.store(read[0], out.row(t));
        recalled = read[1];
      }
      for (int64_t i = 0; kept != nullptr && i < heads_.key_size; ++i)
        columns.store(load_block(state.row(i)), kept + i * heads_.value_size);
    }
  }

  void sweep_for_d_u(int64_t head, const std::vector<float>& a, ConstMatrix d_out, const Scratch& d_u) const {
    const Scratch state(context_, heads_.key_size, kBlockColumns);
    for (int64_t first = 0; first < heads_.value_size; first += kBlockColumns) {
      const Columns columns(first, heads_.value_size);
      state.zero();
      Block next_d_v = zero_block();
      for (int64_t t = length_; t-- > 0;) {
        const Block own = update_twice_and_read(state, a[t + 1], {k_.row(next(t)), times(-a[t + 1], next_d_v)},
                                                {q_.row(t), columns.load(d_out.row(t))}, k_.row(t));
        columns.store(own, d_u.row(t));
        next_d_v = times(beta(t, head), own);
      }
    }
  }

  // Adds this value head's terms to d_q and d_k, and writes its other gradients.
  void backward_head(int64_t head, ConstMatrix errors, ConstMatrix d_out, const DeltaRuleGradients& gradients,
                     const Scratch& d_q, const Scratch& d_k) const {
    const std::vector<float> a = decays(head);
    const Matrix d_v = values_in(gradients.qkv, head);
    // These two are contiguous, since the transposed sweeps read them one value at a time.
    const Scratch u(context_, length_, heads_.value_size), own_d_v(context_, length_, heads_.value_size);
    sweep_for_d_u(head, a, d_out, own_d_v);
    for (int64_t t = 0; t < length_; ++t) {
      gradients.beta.row(begin_ + t)[head] = dot(own_d_v.row(t), errors.row(t), heads_.value_size);
      scale_into(own_d_v.row(t), beta(t, head), heads_.value_size, own_d_v.row(t));
      std::copy_n(own_d_v.row(t), heads_.value_size, d_v.row(t));
      scale_into(errors.row(t), beta(t, head), heads_.value_size, u.row(t));
    }

    std::vector<double> d_g_steps(length_);  // Each is dg - dg'.
    const Scratch state(context_, heads_.value_size, kBlockColumns);
    for (int64_t first = 0; first < heads_.key_size; first += kBlockColumns) {
      const Columns columns(first, heads_.key_size);
      const auto add_to = [&](float* row, Block term)
                              HWY_ATTR { columns.store(times_plus(1, term, columns.load(row)), row); };
      state.zero();
      for (int64_t t = length_; t-- > 0;) {
        const OuterProduct erased{own_d_v.row(next(t)), times(-a[t + 1], columns.load(k_.row(next(t))))};
        const Block d_k1 =
            update_twice_and_read(state, a[t + 1], erased, {d_out.row(t), columns.load(q_.row(t))}, u.row(t));
        add_to(d_k.row(t), d_k1);
        d_g_steps[t] -= lane_sum(columns.load(k_.row(t)), d_k1);
      }
      state.zero();
      Block d_k2 = zero_block();
      for (int64_t t = 0; t < length_; ++t) {
        const Block k = columns.load(k_.row(t));
        const auto read = update_and_read_twice(state, a[t], {u.row(t), k}, d_out.row(t), own_d_v.row(next(t)));
        add_to(d_q.row(t), read[0]);
        add_to(d_k.row(t), d_k2);
        d_g_steps[t] += static_cast<double>(lane_sum(columns.load(q_.row(t)), read[0])) + lane_sum(k, d_k2);
        d_k2 = times(-a[t + 1], read[1]);
      }
    }
    double d_g = 0;
    for (int64_t t = length_; t-- > 1;)
      gradients.log_decay.row(begin_ + t)[head] = static_cast<float>(d_g += d_g_steps[t]);
    gradients.log_decay.row(begin_)[head] = 0;  // The first token's decay multiplies a state of zeros.
  }

  const Context& context_;
  const DeltaRule& rule_;
  RecurrentHeads heads_;
  int64_t begin_, length_, index_;
  Normalized q_, k_;
};

void key_head_forward(const Context& context, const DeltaRule& rule, const Segment& segment, int64_t head,
                      float* states, Matrix out, Matrix errors) {
  KeyHead(context, rule, segment, head).forward(states, out, errors);
}

void key_head_backward(const Context& context, const DeltaRule& rule, const Segment& segment, int64_t head,
                       ConstMatrix errors, ConstMatrix d_out, const DeltaRuleGradients& gradients) {
  KeyHead(context, rule, segment, head).backward(errors, d_out, gradients);
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(key_head_forward);
HWY_EXPORT(key_head_backward);

void delta_rule_forward(const Context& context, const DeltaRule& rule, std::span<float* const> states, Matrix out,
                        Matrix errors) {
  context.run(std::ssize(rule.segments) * rule.heads.key, [&](int64_t task) {
    const int64_t index = task / rule.heads.key;
    if (rule.segments[index].length == 0) return;
    HWY_DYNAMIC_DISPATCH(key_head_forward)(context, rule, rule.segments[index], task % rule.heads.key,
                                           states.empty() ? nullptr : states[index], out, errors);
  });
}

void delta_rule_backward(const Context& context, const DeltaRule& rule, ConstMatrix errors, ConstMatrix d_out,
                         const DeltaRuleGradients& gradients) {
  context.run(std::ssize(rule.segments) * rule.heads.key, [&](int64_t task) {
    const Segment& segment = rule.segments[task / rule.heads.key];
    if (segment.length == 0) return;
    HWY_DYNAMIC_DISPATCH(key_head_backward)(context, rule, segment, task % rule.heads.key, errors, d_out, gradients);
  });
}

}  // namespace graft::kernels::cpu
#endif
