// Reads and validates the JSON body of a request, which is untrusted.
#pragma once

#include <optional>
#include <set>

#include "base/json.h"

namespace graft::server {

// A request's parameters. Null counts as absent, and a bad value throws a 400 error that names its parameter.
class Body {
 public:
  explicit Body(std::string_view text);

  Json whole() && { return std::move(json_); }

  // Returns null if the parameter is absent. This and the other getters mark the parameter as understood.
  const Json* find(const std::string& key);
  bool flag(const std::string& key, bool otherwise);
  std::string text(const std::string& key);
  std::optional<int64_t> integer(const std::string& key, int64_t least, int64_t most);
  std::optional<double> number(const std::string& key, double least, double most);
  // Marks the parameter as understood only if it has this value, and returns whether it does.
  bool allow(const std::string& key, const Json& value);

  void require(bool holds, const std::string& key, std::string_view expectation) const;
  // Throws for any parameter not yet understood, so that nothing a client asked for is silently ignored.
  void refuse_the_rest() const;

 private:
  Json json_;
  std::set<std::string> understood_;
};

// Returns the value if it is an integer in this range. 3.0 counts, since some languages write every number that way.
std::optional<int64_t> whole_number(const Json& value, int64_t least, int64_t most);

// Serialises JSON. It never fails: bytes that aren't UTF-8, as a path or a message may hold, are replaced.
std::string to_text(const Json& value);

}  // namespace graft::server
