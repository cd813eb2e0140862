#pragma once

#include <span>

#include "report/history.h"

namespace graft::report {

// Returns one self-contained HTML page, which has no script.
std::string draw_page(std::span<const History> runs);

// Whether draw_page wrote this text.
bool is_page(std::string_view html);

}  // namespace graft::report
