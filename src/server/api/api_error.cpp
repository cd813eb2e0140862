#include "server/api/api_error.h"

#include "base/log.h"
#include "infer/engine.h"
#include "server/api/body.h"

namespace graft::server {
namespace {

ErrorDetails details_of(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const ApiError*>(&error)) return refusal->details();
  if (dynamic_cast<const infer::Busy*>(&error) != nullptr) return {.status = 429, .code = "queue_full"};
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return {.status = 503, .code = "out_of_memory"};
  return {.status = dynamic_cast<const InputError*>(&error) != nullptr ? 400 : 500};
}

std::string_view type_of(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

HttpResponse error_response(const std::exception& error) {
  const ErrorDetails details = details_of(error);
  if (details.status == 500) log::warn("a request failed: {}", error.what());
  Json json;
  json["message"] = details.code == "out_of_memory" ? "the server is out of memory; try again" : error.what();
  json["type"] = type_of(details.status);
  json["param"] = or_null(details.param);
  json["code"] = or_null(details.code);
  HttpResponse response{.status = details.status, .body = to_text({{"error", json}})};
  if (details.status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  if (details.status == 429) response.headers["Retry-After"] = "1";
  return response;
}

}  // namespace graft::server
