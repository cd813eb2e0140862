#include <barrier>
#include <cmath>
#include <thread>

#include "kernels/cpu/cross_entropy.h"
#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

// A head's inputs, and its loss and gradients by their definitions.
struct HeadCase {
  Floats x;
  Weights weight;
  std::vector<int64_t> labels;
  float cap;
  Exact losses, d_x, d_weight;

  HeadLoss head() { return {.x = x.view(), .weight = weight.stored, .labels = labels.data(), .cap = cap}; }
};

class Head : public Kernels {
 protected:
  HeadCase random_case(int64_t tokens, int64_t hidden, int64_t vocabulary, Format format, float cap) {
    // These scales give the logits a deviation of 1. d_x has that too, since it is mostly the label's row of the
    // weight.
    HeadCase made{random(tokens, hidden, 1 / std::sqrt(hidden)),
                  random_weights(vocabulary, hidden, format, 1, /*sliced=*/cap != 0),
                  {},
                  cap,
                  Exact(1, tokens),
                  Exact(tokens, hidden),
                  Exact(vocabulary, hidden)};
    Exact logits = Exact(tokens, vocabulary).add_product(made.x.exact(), made.weight.exact.transposed());
    Exact d_logits(tokens, vocabulary);
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t label = made.labels.emplace_back(t == 0 ? vocabulary - 1 : random_size(0, vocabulary - 1));
      double total = 0;
      for (int64_t v = 0; v < vocabulary; ++v) {
        if (cap != 0) logits(t, v) = cap * std::tanh(logits(t, v) / cap);
        total += std::exp(logits(t, v));
      }
      made.losses(0, t) = std::log(total) - logits(t, label);
      for (int64_t v = 0; v < vocabulary; ++v) {
        const double slope = cap == 0 ? 1 : 1 - std::pow(logits(t, v) / cap, 2);
        d_logits(t, v) = (std::exp(logits(t, v)) / total - (v == label ? 1 : 0)) * slope;
      }
    }
    made.d_x.add_product(d_logits, made.weight.exact);
    made.d_weight.add_product(d_logits.transposed(), made.x.exact());
    return made;
  }
};

GRAFT_ON_EVERY_TARGET(Head);

// Each shape is tokens, hidden size and vocabulary. The kernel splits the third by tokens, and the fourth by
// vocabulary. About half of that vocabulary lies past the first slice, so that some tokens find their largest logit
// there.
constexpr int64_t kHeadShapes[][3] = {{1, 1, 1}, {17, 70, 45}, {530, 9, 13}, {8, 7, 7001}};

TEST_P(Head, FrozenInEveryArithmetic) {
  for (int index = 0; const auto& [tokens, hidden, vocabulary] : kHeadShapes) {
    HeadCase with = random_case(tokens, hidden, vocabulary, kFormats[index], index == 1 ? 2 : 0);
    const Context context = on_threads(1 + index++ % 3);
    for (const Arithmetic arithmetic : arithmetics()) {
      SCOPED_TRACE(::testing::Message() << "vocabulary " << vocabulary << ", arithmetic "
                                        << static_cast<int>(arithmetic));
      HeadLoss head = with.head();
      head.forward = head.backward = arithmetic;
      Floats losses(1, tokens), d_x(tokens, hidden);
      head_loss(context, head, losses.data(), d_x.view(), {});
      EXPECT_TRUE(is_close(losses, with.losses, tolerance_of(arithmetic)));
      EXPECT_TRUE(is_close(d_x, with.d_x, tolerance_of(arithmetic)));

      Floats losses_alone(1, tokens);
      head_loss(context, head, losses_alone.data(), {}, {});
      EXPECT_TRUE(is_close(losses_alone, with.losses, tolerance_of(arithmetic)));

      if (arithmetic == Arithmetic::kFp32) continue;
      const auto room = arena().make<float>(prepared_size(vocabulary, hidden, arithmetic));
      head.prepared_backward = prepare(context, head.weight, false, arithmetic, room.get());
      Floats d_x_prepared(tokens, hidden);
      head_loss(context, head, losses.data(), d_x_prepared.view(), {});
      EXPECT_TRUE(is_close(d_x_prepared, d_x.exact(), 0));
    }
  }
}

TEST_P(Head, Trained) {
  for (int index = 0; const auto& [tokens, hidden, vocabulary] : kHeadShapes) {
    HeadCase with = random_case(tokens, hidden, vocabulary, Format::kF32, index >= 2 ? 3 : 0);
    const Context context = on_threads(1 + index++ % 3);
    for (const Arithmetic arithmetic : arithmetics()) {
      if (is_integer(arithmetic)) continue;
      HeadLoss head = with.head();
      head.forward = head.backward = head.of_weight_gradient = arithmetic;
      Floats losses(1, tokens), d_x(tokens, hidden), d_weight(vocabulary, hidden);
      head_loss(context, head, losses.data(), d_x.view(), d_weight.view());
      EXPECT_TRUE(is_close(losses, with.losses, tolerance_of(arithmetic)));
      EXPECT_TRUE(is_close(d_x, with.d_x, tolerance_of(arithmetic)));
      // Each value of d_weight is a sum over the tokens, whose rounding errors add up.
      const double growth = arithmetic == Arithmetic::kFp32 ? 1 : std::sqrt(1 + tokens / vocabulary);
      EXPECT_TRUE(is_close(d_weight, with.d_weight, growth * tolerance_of(arithmetic)));
    }
  }
}

TEST_P(Head, VocabularyShardedOverTwoRanks) {
  constexpr int64_t kTokens = 19, kHidden = 21, kBounds[] = {0, 30, 71};
  HeadCase with = random_case(kTokens, kHidden, kBounds[2], Format::kBF16, 4);
  std::vector<Floats> losses(2, Floats(1, kTokens)), d_x(2, Floats(kTokens, kHidden));
  Floats d_weight(kBounds[2], kHidden);
  std::vector<float> offered[2];
  std::barrier both(2);
  const auto run_rank = [&](int rank) {
    const int64_t first = kBounds[rank], count = kBounds[rank + 1] - first;
    std::vector<int64_t> labels = with.labels;
    for (int64_t& label : labels) label -= first;
    HeadLoss head = with.head();
    head.weight = head.weight.slice_rows(first, count);
    head.labels = labels.data();
    head.combine = [&](std::span<float> values, bool largest) {
      offered[rank].assign(values.begin(), values.end());
      both.arrive_and_wait();
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = largest ? std::max(offered[0][i], offered[1][i]) : offered[0][i] + offered[1][i];
      both.arrive_and_wait();
    };
    head_loss(on_threads(1), head, losses[rank].data(), d_x[rank].view(), d_weight.view().slice_rows(first, count));
  };
  std::jthread second_rank(run_rank, 1);
  run_rank(0);
  second_rank.join();

  for (int64_t t = 0; t < kTokens; ++t) {
    for (int64_t j = 0; j < kHidden; ++j) d_x[0](t, j) += d_x[1](t, j);
  }
  EXPECT_TRUE(is_close(losses[0], with.losses));
  EXPECT_TRUE(is_close(losses[1], with.losses));
  EXPECT_TRUE(is_close(d_x[0], with.d_x));
  EXPECT_TRUE(is_close(d_weight, with.d_weight));
}

}  // namespace
}  // namespace graft::kernels::cpu
