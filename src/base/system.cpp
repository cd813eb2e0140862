#include "base/system.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace graft {
namespace {

namespace fs = std::filesystem;

// Returns the amount on the line "Name:   123 kB" of a /proc file, in bytes.
int64_t proc_bytes(const char* path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) return std::stoll(line.substr(name.size())) * 1024;
  }
  return 0;
}

// Returns the numbers that a file starts with. There are none if it is missing or says "max".
std::vector<int64_t> numbers_in(const fs::path& path) {
  std::ifstream file(path);
  std::vector<int64_t> numbers;
  for (int64_t number = 0; file >> number && number > 0;) numbers.push_back(number);
  return numbers;
}

// Returns the folders of this process's cgroup and its ancestors, under cgroup v2 and under v1's `controller`. A limit
// in any of them applies.
std::vector<fs::path> cgroup_folders(const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // "id:controllers:/path"
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(fs::path("/sys/fs/cgroup") / controllers);
    for (const auto& part : fs::path(line.substr(second + 1)).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = std::thread::hardware_concurrency();
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  for (const fs::path& folder : cgroup_folders("cpu")) {
    std::vector<int64_t> quota_and_period;
    for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      for (const int64_t number : numbers_in(folder / name)) quota_and_period.push_back(number);
    }
    // The quota is rounded down, because a thread that is throttled holds up all the others.
    if (quota_and_period.size() == 2) cores = std::min(cores, quota_and_period[0] / quota_and_period[1]);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int unbound_cores() {
  int cores = 1;
  // Affinity belongs to a thread, and the kernel limits a request for every core to the cgroup's cores.
  std::thread([&cores] {
    cpu_set_t all;
    std::memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
    cores = usable_cores();
  }).join();
  return cores;
}

int64_t usable_memory() {
  int64_t bytes = proc_bytes("/proc/meminfo", "MemAvailable:") + proc_bytes("/proc/self/status", "RssAnon:");
  for (const fs::path& folder : cgroup_folders("memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      for (const int64_t limit : numbers_in(folder / name)) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int64_t resident_memory() { return proc_bytes("/proc/self/status", "VmRSS:"); }

int64_t peak_memory() { return proc_bytes("/proc/self/status", "VmHWM:"); }

std::optional<int64_t> address_space_left() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > INT64_MAX) return std::nullopt;
  return std::max<int64_t>(0, static_cast<int64_t>(limit.rlim_cur) - proc_bytes("/proc/self/status", "VmSize:"));
}

}  // namespace graft
