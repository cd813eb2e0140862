// GET over libcurl, on one kept connection.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "hub/settings.h"

namespace graft::hub {

struct Request {
  std::string url;
  double silence_seconds = 0;  // How long nothing may arrive.
  int64_t first_byte = 0;
  // Takes a successful reply's body piece by piece, with each piece's offset in the file. False ends the transfer.
  std::function<bool(int64_t offset, std::string_view bytes)> receive;
};

struct Reply {
  enum class Fault { kNone, kConnection, kSilence, kLasting };

  Fault fault = Fault::kNone;
  std::string cause;  // Of the fault or the status. It quotes neither the server nor a URL, as both can hold secrets.
  int status = 0;
  bool from_endpoint = false;  // Rather than from a host that it redirected to.
  std::string error_code;      // The hub's X-Error-Code.
  std::string error_message;   // Its X-Error-Message, which may quote the token and is never shown.
  std::string next_page;
  std::optional<double> retry_after;

  bool ok() const { return fault == Fault::kNone && (status == 200 || status == 206); }
};

class Http {
 public:
  explicit Http(Settings settings);

  // Follows redirects. The token goes with a request only if its scheme, host and port are the endpoint's.
  Reply get(const Request& request);
  // Later requests go without the token.
  void forget_token() { settings_.token.clear(); }
  const std::string& endpoint_origin() const { return origin_; }

 private:
  Reply get_once(const std::string& url, const Request& request);
  void trust_certificates();

  Settings settings_;
  std::string origin_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

std::string percent_encoded(std::string_view text, bool keep_slashes);

}  // namespace graft::hub
