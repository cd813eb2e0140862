#include "kernels/support.h"

#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "base/random.h"
#include "kernels/cpu/simd.h"

namespace graft::kernels::cpu {
namespace {

template <class T>
void append_bytes(std::vector<uint8_t>& bytes, T value) {
  bytes.resize(bytes.size() + sizeof value);
  std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
}

// Appends `value`, rounded towards zero, in a floating-point format. Returns the rounded value.
double append_encoded(std::vector<uint8_t>& bytes, Format format, float value) {
  if (format == Format::kF32) {
    append_bytes(bytes, value);
    return value;
  }
  if (format == Format::kBF16) {
    const uint32_t high_half = std::bit_cast<uint32_t>(value) >> 16;
    append_bytes(bytes, static_cast<uint16_t>(high_half));
    return std::bit_cast<float>(high_half << 16);
  }
  // f16 has ten bits after the point, and is subnormal below 2^-14. The leading 1 carries into the exponent's field.
  const int exponent = std::max(std::ilogb(value), -14);
  const int digits = static_cast<int>(std::ldexp(std::abs(value), 10 - exponent));
  append_bytes(bytes, static_cast<uint16_t>((value < 0 ? 0x8000 : 0) + ((exponent + 14) << 10) + digits));
  return std::copysign(std::ldexp(digits, exponent - 10), value);
}

}  // namespace

Exact Exact::transposed() const {
  Exact result(columns, rows);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) result(j, i) = (*this)(i, j);
  }
  return result;
}

Exact& Exact::add_product(const Exact& a, const Exact& b, double alpha) {
  for (int64_t i = 0; i < rows; ++i) {
    double* to = &values[i * columns];
    for (int64_t k = 0; k < a.columns; ++k) {
      const double factor = alpha * a(i, k);
      const double* from = &b.values[k * columns];
      for (int64_t j = 0; j < columns; ++j) to[j] += factor * from[j];
    }
  }
  return *this;
}

Floats::Floats(int64_t rows, int64_t columns) : rows_(rows), columns_(columns), values_(rows * stride(), NAN) {}

Exact Floats::exact() const {
  Exact result(rows_, columns_);
  for (int64_t i = 0; i < rows_; ++i) {
    for (int64_t j = 0; j < columns_; ++j) result(i, j) = (*this)(i, j);
  }
  return result;
}

bool Floats::gaps_are_untouched() const {
  for (int64_t i = 0; i < rows_; ++i) {
    for (int64_t j = columns_; j < stride(); ++j) {
      if (!std::isnan((*this)(i, j))) return false;
    }
  }
  return true;
}

std::vector<Arithmetic> arithmetics() {
  std::vector usable = {Arithmetic::kFp32, Arithmetic::kInt16, Arithmetic::kInt8, Arithmetic::kCoarseInt8};
  if (can_multiply_bf16()) usable.push_back(Arithmetic::kBf16);
  return usable;
}

// Rounding to a step s has a root-mean-square error of s / √12, in each of the two operands. For values of deviation 1,
// int16's step is at most √640 / 32760. int8's is about 3 / 127, since the largest of 256 rotated values is about 3,
// and coarse int8's is about 3.3 / 127, for blocks of 640. bf16's step is between 1 / 256 and 1 / 128 of the value.
double typical_error(Arithmetic arithmetic) {
  switch (arithmetic) {
    case Arithmetic::kFp32:
      return kRounding / 5;
    case Arithmetic::kInt16:
      return 3.5e-4;
    case Arithmetic::kInt8:
      return 1.1e-2;
    case Arithmetic::kCoarseInt8:
      return 1.25e-2;
    case Arithmetic::kBf16:
      return 2.8e-3;
  }
  return 0;
}

::testing::AssertionResult is_close(const Floats& actual, const Exact& expected, double tolerance) {
  if (actual.rows() != expected.rows || actual.columns() != expected.columns)
    return ::testing::AssertionFailure() << "the shapes differ";
  if (!actual.gaps_are_untouched()) return ::testing::AssertionFailure() << "a value past a row's end was written";
  for (int64_t i = 0; i < expected.rows; ++i) {
    for (int64_t j = 0; j < expected.columns; ++j) {
      if (std::abs(actual(i, j) - expected(i, j)) <= tolerance * (1 + std::abs(expected(i, j)))) continue;
      return ::testing::AssertionFailure()
             << "element (" << i << ", " << j << ") of " << expected.rows << " by " << expected.columns << " is "
             << actual(i, j) << ", not " << expected(i, j) << " within " << tolerance;
    }
  }
  return ::testing::AssertionSuccess();
}

double dropout_factor(const Dropout& dropout, int64_t token, int64_t head, int64_t column) {
  if (dropout.probability == 0) return 1;
  const uint32_t key = mix32(dropout.keys[token] ^ mix32(dropout.site + head));
  const bool dropped = mix32(key ^ (column * kMixFirst)) < drop_threshold(dropout.probability);
  return dropped ? 0 : 1 / (1.0 - dropout.probability);
}

Kernels::Kernels() { hwy::SetSupportedTargetsForTest(GetParam()); }

Kernels::~Kernels() { hwy::SetSupportedTargetsForTest(0); }

Context Kernels::on_threads(int threads) {
  const auto run = [threads](int64_t count, const std::function<void(int64_t)>& task) {
    std::atomic<int64_t> next = 0;
    const auto work = [&] {
      for (int64_t index = next++; index < count; index = next++) task(index);
    };
    std::vector<std::jthread> others;
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) others.emplace_back(work);
    work();
  };
  return {.threads = threads, .run = run, .arena = &arena_};
}

uint64_t Kernels::next_key() { return derive(0, draws_++); }

int64_t Kernels::random_size(int64_t least, int64_t most) {
  return least + static_cast<int64_t>(next_key() % (most - least + 1));
}

float Kernels::random_value(double deviation) {
  return static_cast<float>((uniform(next_key()) - 0.5) * std::sqrt(12.0) * deviation);
}

Floats Kernels::random(int64_t rows, int64_t columns, double deviation) {
  Floats result(rows, columns);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) result(i, j) = random_value(deviation);
  }
  return result;
}

std::vector<int64_t> Kernels::random_dropout_keys(int64_t tokens) {
  std::vector<int64_t> keys(tokens);
  for (int64_t& key : keys) key = random_size(0, UINT32_MAX);
  return keys;
}

Weights Kernels::random_weights(int64_t rows, int64_t columns, Format format, double deviation, bool sliced) {
  const int64_t offset = sliced ? random_size(1, 70) : 0;
  const int64_t stride = sliced ? columns + random_size(1, 9) : columns;
  Weights weights{Exact(rows, columns)};
  for (int64_t at = 0; at < offset + rows * stride; ++at) {
    double value = 0;
    if (format == Format::kNF4) {  // The sixteen codes have a root mean square of 0.53.
      if (at % kNf4Block == 0) weights.scales.push_back(deviation * (1.8 + random_value(0.25)));
      if (at % 2 == 0) weights.bytes.push_back(random_size(0, 255));
      value = kNf4Codes[at % 2 == 0 ? weights.bytes.back() >> 4 : weights.bytes.back() & 15] * weights.scales.back();
    } else {
      value = append_encoded(weights.bytes, format, random_value(deviation));
    }
    if (at >= offset && (at - offset) % stride < columns)
      weights.exact((at - offset) / stride, (at - offset) % stride) = value;
  }
  weights.stored = {weights.bytes.data(), format, rows, columns, stride, offset, weights.scales.data()};
  return weights;
}

}  // namespace graft::kernels::cpu
