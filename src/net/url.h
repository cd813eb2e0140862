// URLs, as libcurl parses and escapes them.
#pragma once

#include <string>
#include <string_view>

namespace graft::net {

// Resolves a link, which may be relative, against the URL of its page. Returns "" if either is malformed.
std::string resolve_link(const std::string& page, const std::string& link);

// Returns `scheme://host[:port]`, without the scheme's default port, or "" if the URL is malformed.
std::string origin_of(const std::string& url);

// Percent-encodes every byte except letters, digits and `-._~`.
std::string percent_encode(std::string_view text);

// Percent-encodes each segment of a path, and keeps the slashes between them.
std::string percent_encode_path(std::string_view path);

}  // namespace graft::net
