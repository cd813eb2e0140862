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

struct History {
  std::string name;
  std::vector<std::pair<std::string, std::string>> settings;  // The non-null settings, in run.yaml's order.
  std::map<std::string, std::vector<Point>> curves;           // These are indexed by Curve::key.
  int64_t skipped_steps = 0;
  double tokens = 0;
  double seconds = 0;

  // The run may still be writing to the folder.
  static History read(const fs::path& folder);

  const std::vector<Point>& points(const Curve& curve) const { return curves.at(curve.key); }
};

}  // namespace graft::report
