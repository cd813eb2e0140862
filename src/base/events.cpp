#include "base/events.h"

#include <cstdio>
#include <cstdlib>

namespace graft::events {

bool are_wanted() {
  const char* value = std::getenv("GRAFT_EVENTS");
  return value != nullptr && std::string_view(value) == "1";
}

void send(std::string_view event, const Json& data) {
  if (!are_wanted()) return;
  const std::string line =
      Json{{"event", event}, {"data", data}}.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fflush(stdout);
}

}  // namespace graft::events
