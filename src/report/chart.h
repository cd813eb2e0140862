#pragma once

#include <span>

#include "report/history.h"

namespace graft::report {

// Returns an SVG figure of one curve, in which run i has the class "run{i}", or "" if no run has the curve. The
// figure has the same metric's validation too, with the class "validation". The figure contains no text from the user,
// so nothing in it needs escaping.
std::string draw_chart(const Curve& curve, std::span<const History> runs);

}  // namespace graft::report
