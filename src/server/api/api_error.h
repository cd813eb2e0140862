// Errors as OpenAI's API reports them.
#pragma once

#include <exception>

#include "base/error.h"
#include "server/http/http.h"

namespace graft::server {

// The machine-readable part of an error response.
struct ErrorDetails {
  int status = 400;
  std::string param;  // The parameter at fault.
  std::string code;
};

class ApiError : public Error {
 public:
  template <class... Args>
  ApiError(ErrorDetails details, fmt::format_string<Args...> format, Args&&... args)
      : Error(format, std::forward<Args>(args)...), details_(std::make_shared<ErrorDetails>(std::move(details))) {}

  const ErrorDetails& details() const { return *details_; }

 private:
  std::shared_ptr<const ErrorDetails> details_;  // Shared, because copying an exception must not throw.
};

// Returns the response for an exception, in OpenAI's format. An InputError is a 400, a full queue a 429 and a lack of
// memory a 503. Anything unexpected is a 500, and is logged.
HttpResponse error_response(const std::exception& error);

}  // namespace graft::server
