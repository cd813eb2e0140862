#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace graft::net {

std::string encode_base64(std::string_view bytes);

// Decodes RFC 4648's standard alphabet, with padding and without white space. Returns nothing for any other text.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace graft::net
