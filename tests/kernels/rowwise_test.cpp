// The kernels that work on one row at a time: norms, activations and the elementwise ones.
#include <cmath>
#include <numbers>

#include "kernels/cpu/activation.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/norm.h"
#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

using Rowwise = Kernels;
GRAFT_ON_EVERY_TARGET(Rowwise);

TEST_P(Rowwise, AddTransposed) {
  for (const int64_t rows : {1, 16, 37}) {
    Floats x = random(rows, random_size(1, 700));
    Floats sum = random(x.columns(), rows);
    Exact expected = x.exact().transposed();
    std::ranges::transform(expected.values, sum.exact().values, expected.values.begin(), std::plus());
    add_transposed(on_threads(2), x.view(), sum.view());
    EXPECT_TRUE(is_close(sum, expected));
  }
}

// Each shape is rows and columns: narrower than a vector, whole vectors, or ragged. The last is split into several
// tasks.
constexpr int64_t kRowShapes[][2] = {{1, 1}, {4, 3}, {3, 64}, {35, 47}, {67, 501}};

Exact exact_from(int64_t rows, int64_t columns, const std::function<double(int64_t, int64_t)>& element) {
  Exact result(rows, columns);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) result(i, j) = element(i, j);
  }
  return result;
}

Exact sums_from(int64_t rows, int64_t columns, const std::function<double(int64_t, int64_t)>& element) {
  Exact sums(1, columns);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) sums(0, j) += element(i, j);
  }
  return sums;
}

TEST_P(Rowwise, Norms) {
  constexpr float kEpsilon = 0.01F;  // Large enough to matter.
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    for (const auto& [rows, width] : kRowShapes) {
      const bool centred = kind == NormKind::kLayer, has_bias = rows % 2 == 1;
      Floats x = random(rows, width), gain = random(1, width), bias = random(1, width), d_y = random(rows, width);
      Exact y(rows, width), d_x(rows, width), d_gain(1, width);
      for (int64_t i = 0; i < rows; ++i) {
        const auto mean_of = [&](const std::function<double(int64_t)>& term) {
          double sum = 0;
          for (int64_t j = 0; j < width; ++j) sum += term(j);
          return sum / width;
        };
        const double mean = centred ? mean_of([&](int64_t j) { return x(i, j); }) : 0;
        const double deviation =
            std::sqrt(mean_of([&](int64_t j) { return (x(i, j) - mean) * (x(i, j) - mean); }) + kEpsilon);
        const auto unit = [&](int64_t j) { return (x(i, j) - mean) / deviation; };
        const auto d_unit = [&](int64_t j) { return static_cast<double>(d_y(i, j)) * gain(0, j); };
        const double shift = centred ? mean_of(d_unit) : 0;
        const double along = mean_of([&](int64_t j) { return d_unit(j) * unit(j); });
        for (int64_t j = 0; j < width; ++j) {
          y(i, j) = unit(j) * gain(0, j) + (has_bias ? bias(0, j) : 0);
          d_x(i, j) = (d_unit(j) - shift - unit(j) * along) / deviation;
          d_gain(0, j) += d_y(i, j) * unit(j);
        }
      }
      const Norm norm{kind, gain.data(), has_bias ? bias.data() : nullptr, kEpsilon};
      Floats actual_y(rows, width), actual_d_gain(1, width);
      norm_forward(on_threads(3), norm, x.view(), actual_y.view());
      EXPECT_TRUE(is_close(actual_y, y));
      for (float* const wanted_d_gain : {actual_d_gain.data(), static_cast<float*>(nullptr)}) {
        Floats actual_d_x(rows, width);
        norm_backward(on_threads(3), norm, x.view(), d_y.view(), actual_d_x.view(), wanted_d_gain);
        EXPECT_TRUE(is_close(actual_d_x, d_x));
      }
      EXPECT_TRUE(is_close(actual_d_gain, d_gain));
    }
  }
}

double nonlinearity_at(Nonlinearity function, double x) {
  if (function == Nonlinearity::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

TEST_P(Rowwise, Activations) {
  constexpr double kStep = 1e-5;  // The step of the central difference that gives the derivative.
  for (const Nonlinearity function : {Nonlinearity::kSilu, Nonlinearity::kGeluTanh}) {
    for (const auto& [rows, width] : kRowShapes) {
      for (const bool gated : {false, true}) {
        if (!gated && width > 100) continue;
        Floats x = random(rows, gated ? 2 * width : width, 2), d_y = random(rows, width);
        if (rows > 2) x(1, 0) = 200, x(2, 0) = -200;  // e^200 overflows in single precision.
        Exact y(rows, width), d_x(rows, x.columns());
        for (int64_t i = 0; i < rows; ++i) {
          for (int64_t j = 0; j < width; ++j) {
            const double gate = x(i, j), up = gated ? x(i, width + j) : 1, value = nonlinearity_at(function, gate);
            const double rise = nonlinearity_at(function, gate + kStep) - nonlinearity_at(function, gate - kStep);
            y(i, j) = value * up;
            d_x(i, j) = d_y(i, j) * up * rise / (2 * kStep);
            if (gated) d_x(i, width + j) = d_y(i, j) * value;
          }
        }
        Floats actual_y(rows, width), actual_d_x(rows, x.columns());
        activation_forward(on_threads(3), function, x.view(), actual_y.view());
        activation_backward(on_threads(3), function, x.view(), d_y.view(), actual_d_x.view());
        EXPECT_TRUE(is_close(actual_y, y));
        EXPECT_TRUE(is_close(actual_d_x, d_x));
      }
    }
  }
}

TEST_P(Rowwise, SumsAndScales) {
  const Context context = on_threads(3);
  for (const auto& [rows, width] : kRowShapes) {
    Floats x = random(rows, width), other = random(rows, width), scale = random(1, width), shift = random(1, width);
    Floats sum(rows, width), sums(1, width), d_x(rows, width), d_x_alone(rows, width), d_scale(1, width);

    add(context, x.view(), other.view(), sum.view());
    EXPECT_TRUE(is_close(sum, exact_from(rows, width, [&](int64_t i, int64_t j) { return x(i, j) + other(i, j); })));

    column_sums(context, x.view(), sums.data());
    EXPECT_TRUE(is_close(sums, sums_from(rows, width, [&](int64_t i, int64_t j) { return x(i, j); })));

    for (const auto& [scaled, shifted] : {std::pair(true, true), {true, false}, {false, true}}) {
      Floats y(rows, width);
      scale_columns(context, x.view(), scaled ? scale.data() : nullptr, shifted ? shift.data() : nullptr, y.view());
      EXPECT_TRUE(is_close(y, exact_from(rows, width, [&](int64_t i, int64_t j) {
                             return x(i, j) * (scaled ? scale(0, j) : 1.0) + (shifted ? shift(0, j) : 0.0);
                           })));
    }

    scale_columns_backward(context, x.view(), scale.data(), other.view(), d_x.view(), d_scale.data());
    scale_columns_backward(context, x.view(), scale.data(), other.view(), d_x_alone.view(), nullptr);
    const Exact expected = exact_from(rows, width, [&](int64_t i, int64_t j) { return other(i, j) * scale(0, j); });
    EXPECT_TRUE(is_close(d_x, expected));
    EXPECT_TRUE(is_close(d_x_alone, expected));
    EXPECT_TRUE(is_close(d_scale, sums_from(rows, width, [&](int64_t i, int64_t j) { return other(i, j) * x(i, j); })));
  }
}

TEST_P(Rowwise, DropoutDropsTheElementsThatItsKeysChoose) {
  for (const auto& [rows, width] : kRowShapes) {
    const std::vector<int64_t> keys = random_dropout_keys(rows);
    const Dropout rule{rows % 2 == 0 ? 0.7F : 0.3F, UINT32_MAX, keys.data(), random_size(0, 1000)};
    Floats x = random(rows, width), y(rows, width);
    dropout(on_threads(3), rule, x.view(), y.view());
    EXPECT_TRUE(is_close(y, exact_from(rows, width, [&](int64_t i, int64_t j) {
                           return x(i, j) * dropout_factor(rule, i, 0, rule.first_column + j);
                         })));
  }
}

TEST_P(Rowwise, Rope) {
  for (int trial = 0; trial < 8; ++trial) {
    const int64_t tokens = random_size(1, 9), half = trial == 0 ? 32 : random_size(1, 40);
    const Heads heads{random_size(2, 4), random_size(1, 2), 2 * half + (trial < 4 ? 0 : random_size(1, 9))};
    const float direction = trial % 2 == 0 ? 1 : -1;
    Floats x = random(tokens, heads.packed_width()), rope_table(tokens, 2 * half), y(tokens, heads.packed_width());
    Exact expected = x.exact();
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < half; ++i) {
        const double angle = random_value(2), cosine = std::cos(angle), sine = std::sin(direction * angle);
        rope_table(t, i) = cosine;
        rope_table(t, half + i) = std::sin(angle);
        for (int64_t j = i; j < heads.query_width() + heads.key_width(); j += heads.size) {
          expected(t, j) = x(t, j) * cosine - x(t, j + half) * sine;
          expected(t, j + half) = x(t, j) * sine + x(t, j + half) * cosine;
        }
      }
    }
    rope(on_threads(1), heads, rope_table.view(), direction, x.view(), y.view());
    EXPECT_TRUE(is_close(y, expected));
  }
}

}  // namespace
}  // namespace graft::kernels::cpu
