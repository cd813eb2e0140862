// The objectives as plain data. docs/objectives.md has their mathematics.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace graft::train {

struct SupervisedSettings {};

// DPO, SimPO and ORPO: a weighted sum of losses on a chosen and a rejected answer.
struct PairSettings {
  enum class Loss { kSigmoid, kRobust, kHinge, kIpo, kSigmoidNorm, kSft, kSimpo, kOrpo };
  struct Term {
    Loss loss;
    double weight = 1;
  };

  std::vector<Term> terms = {{Loss::kSigmoid}};
  bool has_reference = true;
  double beta = 0.1;
  double label_smoothing = 0;
  double margin = 0;  // SimPO's γ.
};

struct KtoSettings {
  double beta = 0.1;
  double desirable_weight = 1;
  double undesirable_weight = 1;
  int64_t max_length = INT32_MAX;  // It also limits a prompt that is joined to another row's answer.
};

struct DistillationSettings {
  double beta = 0;  // 0 is the forward KL divergence, 1 the reverse one, and between them lies the Jensen-Shannon.
  double temperature = 1;
  double ratio = 1;  // The divergence's share of the loss. The rest is the cross-entropy of the labels.

  // The rest are torchtune's. It sums the two KL divergences, with `beta` as the reverse one's share; leaves the
  // teacher's entropy in the forward one; and multiplies the gradient by its micro-batches over the step's tokens.
  bool follows_torchtune = false;
  int64_t torchtune_micro_batches = 1;
};

struct GrpoSettings {
  enum class Loss { kGrpo, kDapo, kDrGrpo };

  Loss loss = Loss::kDapo;
  double beta = 0;
  double epsilon_low = 0.2;
  double epsilon_high = 0.2;
  bool ratio_of_sequences = false;
  double temperature = 1;
  int64_t max_completion_length = 512;
};

using ObjectiveSettings =
    std::variant<SupervisedSettings, PairSettings, KtoSettings, DistillationSettings, GrpoSettings>;

}  // namespace graft::train
