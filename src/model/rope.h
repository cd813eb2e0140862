// Rotary position embeddings, as config.json describes them. rope_turns.h has their mathematics.
#pragma once

#include <variant>
#include <vector>

#include "base/settings.h"

namespace graft::model {

struct Rope {
  // Slows every wave.
  struct Linear {
    double factor;
  };
  // Slows the waves that are long against the original context, and blends in between by wavelength.
  struct Llama3 {
    double factor, low_frequency_factor, high_frequency_factor;
  };
  // The same, but blends by index, from the wave that turns beta_fast times in that context to beta_slow times.
  struct Yarn {
    double factor, beta_fast, beta_slow;
    bool truncate;
  };
  // A factor for each wave. A row longer than the original context takes the long ones, for all its tokens.
  struct LongRope {
    std::vector<float> short_factors, long_factors;
  };

  double base = 10000;
  int64_t size = 0;  // How many of a head's values are turned.
  int64_t original_positions = 0;
  double amplitude = 1;  // Of the cosines and sines.
  std::variant<std::monostate, Linear, Llama3, Yarn, LongRope> scaling;

  bool depends_on_length() const { return std::holds_alternative<LongRope>(scaling); }
};

// transformers 4 has rope_theta and rope_scaling; transformers 5 has both in rope_parameters. Returns the latter form.
Settings rope_parameters(const Settings& config, double usual_base);

Rope read_rope(const Settings& parameters, int64_t head_size, int64_t max_positions);

}  // namespace graft::model
