#include "report/curves.h"

#include <limits>

namespace graft::report {
namespace {

// JSON has no NaN or infinity, so metrics.jsonl writes them as strings.
double number_of(const Json& value) {
  if (value.is_number()) return value.get<double>();
  return value == "inf" ? std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

std::optional<double> Curve::value_in(const Json& line) const {
  if (!line.contains(key) || (divisor != nullptr && !line.contains(divisor))) return std::nullopt;
  return number_of(line[key]) / (divisor != nullptr ? number_of(line[divisor]) : 1);
}

}  // namespace graft::report
