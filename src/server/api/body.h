// The JSON of a request, which anyone may have written.
#pragma once

#include <optional>
#include <set>

#include "base/json.h"

namespace graft::server {

// An object of parameters. Null counts as absent, and a bad value is a 400 that names its parameter.
class Body {
 public:
  explicit Body(std::string_view text);

  // Null if absent. Each of these marks the parameter as understood.
  const Json* find(const std::string& key);
  bool flag(const std::string& key, bool otherwise);
  std::string text(const std::string& key);
  std::optional<int64_t> integer(const std::string& key, int64_t least, int64_t most);
  std::optional<double> number(const std::string& key, double least, double most);
  // Understood only if it has this value.
  bool allow(const std::string& key, const Json& value);

  void require(bool holds, const std::string& key, std::string_view expectation) const;
  // So that nothing that was asked for is dropped silently.
  void refuse_the_rest() const;

 private:
  Json json_;
  std::set<std::string> understood_;
};

// 3.0 counts, as some languages write every number so.
std::optional<int64_t> whole_number(const Json& value, int64_t least, int64_t most);

// Never fails, though a path or a message may hold bytes that aren't UTF-8.
std::string to_text(const Json& value);

}  // namespace graft::server
