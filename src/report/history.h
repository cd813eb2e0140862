// The settings and metrics that a run's folder records.
#pragma once

#include <map>
#include <vector>

#include "report/curves.h"

namespace graft::report {

struct Point {
  double step;
  double value;
};

struct Sample {
  std::string prompt, answer;  // The row's own.
  std::string before, after;   // The replies of the base and of the tuned model.
};

struct Samples {
  std::vector<Sample> rows;
  bool are_held_out = false;
  bool has_before = true;
};

// Each of its lines has a step's first prompt, and that prompt's completions with their rewards.
inline constexpr const char* kCompletionsFile = "completions.jsonl";

struct RewardedGroup {
  struct Completion {
    std::string text;
    std::optional<double> reward;
  };

  int64_t step = 0;
  std::string prompt;
  std::vector<Completion> completions;
};

struct History {
  std::string name;
  std::vector<std::pair<std::string, std::string>> settings;  // The non-null settings, in run.yaml's order.
  std::vector<Curve> curves;
  std::map<std::string, std::vector<Point>> values;  // These are indexed by Curve::key.
  std::vector<RewardedGroup> groups;                 // Those of the first, the middle and the last step.
  int64_t skipped_steps = 0;
  double tokens = 0;
  double seconds = 0;
  Samples samples;  // They need the model, so the caller adds them.

  // The run may still be writing to the folder.
  static History read(const fs::path& folder);
  static History read_metrics(const fs::path& folder);  // It leaves out the settings.

  std::vector<Point> points(const std::string& key) const {
    return values.contains(key) ? values.at(key) : std::vector<Point>();
  }
};

}  // namespace graft::report
