#include "jobs/resources.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace graft::jobs {
namespace {

constexpr std::string_view kGpu = "nvidia.com/gpu";
constexpr std::string_view kMig = "nvidia.com/mig-";

// Parses a Kubernetes quantity, such as "2", "500m", "1.5Gi" or "1e3".
std::optional<double> quantity_of(std::string_view text) {
  if (text.empty() || (text[0] != '.' && std::isdigit(static_cast<unsigned char>(text[0])) == 0)) return std::nullopt;
  double amount = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), amount);
  if (status != std::errc()) return std::nullopt;
  const std::string_view digits = text.substr(0, end - text.data());
  const std::string_view unit = text.substr(digits.size());
  if (unit.empty()) return amount;
  if (digits.find_first_of("eE") != std::string::npos) return std::nullopt;
  if (const size_t power = std::string_view("KMGTPE").find(unit[0]);
      power != std::string::npos && unit.substr(1) == "i")
    return amount * std::pow(1024.0, static_cast<double>(power + 1));
  const size_t power = std::string_view("num kMGTPE").find(unit[0]);
  if (unit.size() > 1 || unit == " " || power == std::string::npos) return std::nullopt;
  return power < 3 ? amount / std::pow(1000.0, static_cast<double>(3 - power))
                   : amount * std::pow(1000.0, static_cast<double>(power - 3));
}

int64_t count_of(const Json& quantity) {
  const double amount = quantity_of(quantity.is_string() ? quantity.get<std::string>() : quantity.dump()).value_or(0);
  return static_cast<int64_t>(std::ceil(std::min(amount, 1e9)));
}

std::string resource_name(const std::string& given) {
  std::string lower;
  for (const unsigned char letter : given) lower += static_cast<char>(std::tolower(letter));
  if (lower == "gpu") return std::string(kGpu);
  if (lower == "storage") return "ephemeral-storage";
  if (lower.starts_with("mig-")) return "nvidia.com/" + lower;
  if (among(lower, {"cpu", "memory", "ephemeral-storage"})) return lower;
  if (given.starts_with("hugepages-") || given.find('/') != std::string::npos) return given;
  throw InputError("resources: {:?} is not cpu, memory, gpu, storage, mig-TYPE or a name such as amd.com/gpu", given);
}

}  // namespace

Json resource_requirements(const Pairs& per_node) {
  Json amounts = Json::object();
  std::string accelerator;
  for (const auto& [given, amount] : per_node) {
    const std::string name = resource_name(given);
    if (!quantity_of(amount))
      throw InputError("resources: {} is {:?}, but must be a quantity such as 2, 500m or 8Gi", given, amount);
    if (name == kGpu || name.starts_with(kMig)) {
      if (!accelerator.empty()) throw InputError("resources: a node can't have both {} and {}", accelerator, name);
      accelerator = name;
    }
    amounts[name] = amount;
  }
  Json resources;
  resources["limits"] = resources["requests"] = amounts;
  return resources;
}

int64_t gpus_in(const Json& resources) {
  for (const char* bound : {"requests", "limits"}) {
    for (const auto& [name, amount] : at(resources, bound).items()) {
      if (name.find("gpu") != std::string::npos && count_of(amount) > 0) return count_of(amount);
    }
  }
  return 0;
}

int64_t cpus_in(const Json& resources) {
  const int64_t requested = count_of(at(resources, "requests/cpu"));
  return requested > 0 ? requested : count_of(at(resources, "limits/cpu"));
}

Device device_of(const Json& resources) {
  Device device;
  for (const auto& [name, amount] : at(resources, "limits").items()) {
    const std::string count = amount.is_string() ? amount.get<std::string>() : amount.dump();
    const std::string kind = name == "huawei.com/Ascend910" ? "npu" : name.substr(name.find('/') + 1);
    if (among(kind, {"gpu", "tpu", "npu"}) || name.starts_with(kMig)) return {kind, count};
    if (name == "cpu") device = {name, count};
  }
  return device;
}

}  // namespace graft::jobs
