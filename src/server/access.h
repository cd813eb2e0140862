// Who may ask.
#pragma once

#include "server/http/http.h"

namespace graft::server {

// With keys, a request needs one. With none, it must not come from a web page of another site. Throws an ApiError.
// `bound_host` is the address that the server listens on.
void check_access(const HttpRequest& request, const std::vector<std::string>& keys, const std::string& bound_host);

}  // namespace graft::server
