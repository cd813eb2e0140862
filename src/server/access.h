// Decides who may use the server: API keys, and protection from other sites' web pages.
#pragma once

#include "server/http/http.h"

namespace graft::server {

// Throws an ApiError unless the request is allowed. If there are keys, it must present one. Otherwise it must not come
// from a web page of another site. `bound_host` is the address that the server listens on.
void check_access(const HttpRequest& request, const std::vector<std::string>& keys, const std::string& bound_host);

}  // namespace graft::server
