// Rotary position embeddings, as config.json describes them. rope_table.h has their mathematics.
#pragma once

#include <variant>
#include <vector>

#include "base/settings.h"

namespace graft::model {

struct Rope {
  // Divides every frequency by the factor.
  struct Linear {
    double factor;
    bool operator==(const Linear&) const = default;
  };
  // Divides the frequencies whose wavelengths are long against the original context, keeps the short ones, and
  // interpolates in between by wavelength.
  struct Llama3 {
    double factor, low_frequency_factor, high_frequency_factor;
    bool operator==(const Llama3&) const = default;
  };
  // Like Llama3, but it interpolates by index, from the frequency that makes beta_fast rotations in the original
  // context to the one that makes beta_slow.
  struct Yarn {
    double factor, beta_fast, beta_slow;
    bool truncate;
    bool operator==(const Yarn&) const = default;
  };
  // Has a factor for each frequency. All the tokens of a row longer than the original context take the long factors.
  struct LongRope {
    std::vector<float> short_factors, long_factors;
    bool operator==(const LongRope&) const = default;
  };
  // Rotates only the first `pairs` pairs of a head, at the frequencies that they have in the whole head, divided by the
  // factor.
  struct Proportional {
    int64_t pairs;
    double factor;
    bool operator==(const Proportional&) const = default;
  };

  double base = 10000;
  int64_t size = 0;  // How many of a head's values are rotated.
  int64_t original_positions = 0;
  double amplitude = 1;  // This multiplies the cosines and sines.
  std::variant<std::monostate, Linear, Llama3, Yarn, LongRope, Proportional> scaling;

  bool operator==(const Rope&) const = default;
  bool depends_on_length() const {
    const auto* factors = std::get_if<LongRope>(&scaling);
    return factors != nullptr && factors->short_factors != factors->long_factors;
  }
};

// transformers 4 has rope_theta and rope_scaling; transformers 5 has both in rope_parameters. Returns the latter form.
Settings rope_parameters(const Settings& config, double usual_base);

// YaRN's mscale, by which it sharpens the softmax in a context that is `factor` times as long.
double yarn_gain(double factor, double weight);

Rope read_rope(const Settings& parameters, int64_t head_size, int64_t max_positions);

}  // namespace graft::model
