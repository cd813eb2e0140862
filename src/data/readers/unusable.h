// A value that JSON can't hold, or that can't be read, is stored as binary JSON. It is an error only if it is used.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace graft::data {

// `cause` follows the column's name in an error message: `holds the error "#REF!"; correct or remove the row`.
// Without one, the value is raw bytes, such as an image, which are not kept.
inline Json unusable(std::string_view cause = {}) { return Json::binary({cause.begin(), cause.end()}); }

// Returns the cause. It is empty for raw bytes and for any usable value.
inline std::string unusable_cause(const Json& value) {
  return value.is_binary() ? std::string(value.get_binary().begin(), value.get_binary().end()) : "";
}

}  // namespace graft::data
