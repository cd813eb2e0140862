// GET requests to the hub: its redirects, its paging and error headers, and which hosts may see the token.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "hub/settings.h"
#include "net/http_client.h"

namespace graft::hub {

struct Request {
  std::string url;
  double idle_seconds = 0;  // The request times out after this long without a byte.
  int64_t first_byte = 0;
  // Receives a successful reply's body piece by piece, with each piece's offset in the file. It returns false to
  // cancel.
  std::function<bool(int64_t offset, std::string_view bytes)> receive;
};

struct Reply {
  enum class Fault { kNone, kConnection, kTimeout, kPermanent };

  Fault fault = Fault::kNone;
  // Describes the fault or the status. It quotes neither the server nor a URL, since both can hold secrets.
  std::string cause;
  int status = 0;
  bool from_endpoint = false;  // This is false if the reply came from another host, after a redirect.
  std::string error_code;      // The hub's X-Error-Code.
  std::string error_message;   // The hub's X-Error-Message, which may quote the token and is never shown.
  std::string next_page;
  std::optional<double> retry_after;  // The seconds that the server asks the client to wait.

  bool ok() const { return fault == Fault::kNone && (status == 200 || status == 206); }
};

class Session {
 public:
  explicit Session(const Settings& settings);

  // Follows redirects. The token is sent only to URLs that have the endpoint's scheme, host and port.
  Reply get(const Request& request);
  // Sends later requests without the token.
  void forget_token() { token_.clear(); }
  const std::string& endpoint_origin() const { return endpoint_origin_; }

 private:
  std::string token_;
  std::string endpoint_origin_;
  net::HttpClient client_;
};

}  // namespace graft::hub
