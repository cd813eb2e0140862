// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <optional>

namespace graft {

int usable_cores();       // The number of cores that affinity and the cgroup's quota allow.
int unbound_cores();      // That number without this process's affinity, which a launcher may have narrowed.
int64_t usable_memory();  // The most that this process could hold: the cgroup's limit, or its own plus what is free.
int64_t resident_memory();
int64_t peak_memory();
// Returns the bytes that `ulimit -v` still allows, if it sets a limit. Reserved memory counts, even if it is untouched.
std::optional<int64_t> address_space_left();

}  // namespace graft
