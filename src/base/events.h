// Events for a program that drives this one, as the Python API does. With GRAFT_EVENTS=1, each is a line of JSON on
// standard output, such as {"event": "progress", "data": {...}}, and takes the place of what a terminal would show.
#pragma once

#include "base/json.h"

namespace graft::events {

bool are_wanted();

// Does nothing unless events are wanted.
void send(std::string_view event, const Json& data);

}  // namespace graft::events
