#include "base/error.h"

namespace graft {

std::string Error::message(fmt::string_view format, fmt::format_args args) { return fmt::vformat(format, args); }

}  // namespace graft
