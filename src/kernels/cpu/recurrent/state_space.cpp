// Mamba-2's scan, token by token. With a = e^g and u = Δx, a head's state S [key size, value size] goes
//   S ← a S + B uᵀ        y = SᵀC + skip * x
//
// The backward pass stores no states. With D the gradient of S, it makes three more sweeps of the same kind:
//   backward, over D:     D ← a' D + C dyᵀ, where ' marks the next token.   du = DᵀB
//   backward, over Dᵀ:    the same D.                                       dB = D u
//   forward, over Sᵀ:     the same S.                                       dC = S dy
// The decay's gradient follows from one head's terms of the last two: dg = dg' + C·dC - B·dB.
#include "kernels/cpu/recurrent/state_space.h"

#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/recurrent/state_space.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/recurrent/sweeps-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// One value head's part of one segment.
class ScanHead {
 public:
  ScanHead(const StateSpace& scan, const Segment& segment, int64_t head)
      : scan_(scan),
        heads_(scan.heads),
        begin_(segment.begin),
        length_(segment.length),
        head_(head),
        x_(values_in(scan.x_b_c)),
        b_(keys_in(scan.x_b_c, 0)),
        c_(keys_in(scan.x_b_c, 1)),
        decays_(length_ + 1) {
    for (int64_t t = 0; t < length_; ++t) decays_[t] = std::exp(scan.log_decay.row(begin_ + t)[head]);
  }

  void forward(const Context& context, float* kept, Matrix all_out) const {
    const Matrix out = values_in(all_out);
    const Scratch state(context, heads_.key_size, kBlockColumns);
    for (int64_t first = 0; first < heads_.value_size; first += kBlockColumns) {
      const Columns columns(first, heads_.value_size);
      for (int64_t i = 0; i < heads_.key_size; ++i)
        store_block(kept == nullptr ? zero_block() : columns.load(kept + i * heads_.value_size), state.row(i));
      for (int64_t t = 0; t < length_; ++t) {
        const Block x = columns.load(x_.row(t));
        const Block read = update_and_read(state, decays_[t], {b_.row(t), times(step(t), x)}, c_.row(t));
        columns.store(times_plus(scan_.skip[head_], x, read), out.row(t));
      }
      for (int64_t i = 0; kept != nullptr && i < heads_.key_size; ++i)
        columns.store(load_block(state.row(i)), kept + i * heads_.value_size);
    }
  }

  // Writes the gradients of x and of the step.
  void backward_to_values(const Context& context, ConstMatrix all_d_out, const StateSpaceGradients& gradients) const {
    const ConstMatrix d_out = values_in(all_d_out);
    const Matrix d_x = values_in(gradients.x_b_c);
    const Scratch state(context, heads_.key_size, kBlockColumns);
    for (int64_t first = 0; first < heads_.value_size; first += kBlockColumns) {
      const Columns columns(first, heads_.value_size);
      state.zero();
      for (int64_t t = length_; t-- > 0;) {
        const Block d_y = columns.load(d_out.row(t));
        const Block d_u = update_and_read(state, decays_[t + 1], {c_.row(t), d_y}, b_.row(t));
        columns.store(times_plus(scan_.skip[head_], d_y, times(step(t), d_u)), d_x.row(t));
        float& d_step = gradients.step.row(begin_ + t)[head_];
        d_step = (first == 0 ? 0 : d_step) + lane_sum(columns.load(x_.row(t)), d_u);
      }
    }
  }

  // Adds this head's terms to one block of the columns of dB and dC. `d_g_steps` gets that block's part of dg - dg'.
  void backward_to_keys(const Context& context, ConstMatrix all_d_out, int64_t first, Matrix d_x_b_c,
                        Matrix d_g_steps) const {
    const ConstMatrix d_out = values_in(all_d_out);
    const Matrix d_b = keys_in(d_x_b_c, 0), d_c = keys_in(d_x_b_c, 1);
    const Columns columns(first, heads_.key_size);
    const bool is_first_of_group = head_ % (heads_.value / heads_.key) == 0;
    const auto add_to = [&](float* row, Block term) HWY_ATTR {
      columns.store(is_first_of_group ? term : times_plus(1, term, columns.load(row)), row);
    };
    const Scratch state(context, heads_.value_size, kBlockColumns);
    state.zero();
    for (int64_t t = length_; t-- > 0;) {
      const OuterProduct update{d_out.row(t), columns.load(c_.row(t))};
      const Block term = times(step(t), update_and_read(state, decays_[t + 1], update, x_.row(t)));
      add_to(d_b.row(t), term);
      d_g_steps.row(begin_ + t)[head_] = -lane_sum(columns.load(b_.row(t)), term);
    }
    state.zero();
    for (int64_t t = 0; t < length_; ++t) {
      const OuterProduct update{x_.row(t), times(step(t), columns.load(b_.row(t)))};
      const Block term = update_and_read(state, decays_[t], update, d_out.row(t));
      add_to(d_c.row(t), term);
      d_g_steps.row(begin_ + t)[head_] += lane_sum(columns.load(c_.row(t)), term);
    }
  }

 private:
  template <class T>
  MatrixView<T> values_in(MatrixView<T> matrix) const {
    return matrix.slice_rows(begin_, length_).slice_columns(head_ * heads_.value_size, heads_.value_size);
  }
  // `which` is 0 for B and 1 for C.
  template <class T>
  MatrixView<T> keys_in(MatrixView<T> x_b_c, int64_t which) const {
    const int64_t group = head_ / (heads_.value / heads_.key);
    const int64_t first = heads_.value_width() + which * heads_.key_width() + group * heads_.key_size;
    return x_b_c.slice_rows(begin_, length_).slice_columns(first, heads_.key_size);
  }
  float step(int64_t t) const { return scan_.step.row(begin_ + t)[head_]; }

  const StateSpace& scan_;
  RecurrentHeads heads_;
  int64_t begin_, length_, head_;
  ConstMatrix x_, b_, c_;
  std::vector<float> decays_;  // a for each token, and then a 0.
};

void scan_forward(const Context& context, const StateSpace& scan, std::span<float* const> states, Matrix out) {
  const RecurrentHeads& heads = scan.heads;
  context.run(std::ssize(scan.segments) * heads.value, [&](int64_t task) HWY_ATTR {
    const int64_t index = task / heads.value, head = task % heads.value;
    float* kept = states.empty() ? nullptr : states[index] + head * heads.key_size * heads.value_size;
    ScanHead(scan, scan.segments[index], head).forward(context, kept, out);
  });
}

// The heads of a group all add to its dB and dC, so that work is divided among threads by blocks of their columns.
void scan_backward(const Context& context, const StateSpace& scan, ConstMatrix d_out,
                   const StateSpaceGradients& gradients) {
  const RecurrentHeads& heads = scan.heads;
  const int64_t segments = std::ssize(scan.segments);
  const int64_t blocks = ceil_div(heads.key_size, kBlockColumns);
  const Scratch room(context, blocks * d_out.rows, heads.value);
  const auto d_g_steps = [&](int64_t block) {
    return Matrix{room.row(block * d_out.rows), d_out.rows, heads.value, heads.value};
  };
  context.run(segments * heads.key * blocks, [&](int64_t task) HWY_ATTR {
    const int64_t block = task % blocks, group = task / blocks % heads.key, in_group = heads.value / heads.key;
    for (int64_t head = group * in_group; head < (group + 1) * in_group; ++head) {
      ScanHead(scan, scan.segments[task / blocks / heads.key], head)
          .backward_to_keys(context, d_out, block * kBlockColumns, gradients.x_b_c, d_g_steps(block));
    }
  });
  context.run(segments * heads.value, [&](int64_t task) HWY_ATTR {
    const Segment& segment = scan.segments[task / heads.value];
    const int64_t head = task % heads.value;
    ScanHead(scan, segment, head).backward_to_values(context, d_out, gradients);
    double d_g = 0;
    for (int64_t t = segment.begin + segment.length; t-- > segment.begin;) {
      for (int64_t block = 0; block < blocks; ++block) d_g += d_g_steps(block).row(t)[head];
      // The first token's decay multiplies a state of zeros.
      gradients.log_decay.row(t)[head] = t == segment.begin ? 0 : static_cast<float>(d_g);
    }
  });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(scan_forward);
HWY_EXPORT(scan_backward);

void state_space_forward(const Context& context, const StateSpace& scan, std::span<float* const> states, Matrix out) {
  HWY_DYNAMIC_DISPATCH(scan_forward)(context, scan, states, out);
}

void state_space_backward(const Context& context, const StateSpace& scan, ConstMatrix d_out,
                          const StateSpaceGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(scan_backward)(context, scan, d_out, gradients);
}

}  // namespace graft::kernels::cpu
#endif
