#pragma once

#include <exception>

#include "base/error.h"
#include "server/http/http.h"

namespace graft::server {

// What a program needs to know of a refusal.
struct Fault {
  int status = 400;
  std::string param;  // The parameter at fault.
  std::string code;
};

class ApiError : public Error {
 public:
  template <class... Args>
  ApiError(Fault fault, fmt::format_string<Args...> format, Args&&... args)
      : Error(format, std::forward<Args>(args)...), fault_(std::make_shared<Fault>(std::move(fault))) {}

  const Fault& fault() const { return *fault_; }

 private:
  std::shared_ptr<const Fault> fault_;  // Copying an exception must not throw.
};

// In OpenAI's shape. An InputError is a 400, a full queue a 429, a lack of memory a 503, and anything unexpected a 500,
// which is logged.
HttpResponse error_response(const std::exception& error);

}  // namespace graft::server
