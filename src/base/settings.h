#pragma once

#include <string>

#include "base/error.h"
#include "base/json.h"

namespace graft {

// A JSON object of settings, such as config.json. Null counts as absent, and an error names the file and the key.
class Settings {
 public:
  Settings(Json json, std::string place) : json_(std::move(json)), place_(std::move(place)) {
    if (!json_.is_object()) throw InputError("{}: must be a JSON object", place_);
  }
  static Settings read(const fs::path& path) { return {read_json(path), path.string()}; }

  const Json& json() const { return json_; }
  const std::string& place() const { return place_; }
  bool has(const std::string& key) const { return json_.contains(key) && !json_[key].is_null(); }
  Settings nested(const std::string& key) const { return {json_.at(key), place_ + ": " + key}; }

  template <class T>
  T get(const std::string& key) const {
    if (!has(key)) throw InputError("{}: {} is missing", place_, key);
    const Json& value = json_[key];
    if constexpr (std::is_same_v<T, bool>) {
      require(value.is_boolean(), key, "true or false");
    } else if constexpr (std::is_integral_v<T>) {
      require(value.is_number_integer(), key, "a whole number");
    } else if constexpr (std::is_floating_point_v<T>) {
      require(value.is_number(), key, "a number");
    } else {
      require(value.is_string(), key, "text");
    }
    return value.get<T>();
  }
  template <class T>
  T get(const std::string& key, const T& otherwise) const {
    return has(key) ? get<T>(key) : otherwise;
  }

  int64_t size(const std::string& key) const {
    const auto value = get<int64_t>(key);
    require(value > 0 && value < 1 << 30, key, "a positive size");
    return value;
  }
  int64_t size(const std::string& key, int64_t otherwise) const { return has(key) ? size(key) : otherwise; }

  float probability(const std::string& key, float otherwise) const {
    const float value = get(key, otherwise);
    require(value >= 0 && value < 1, key, "at least 0 and below 1");
    return value;
  }

  void require(bool holds, const std::string& key, std::string_view expectation) const {
    if (!holds)
      throw InputError("{}: {} is {}, but must be {}", place_, key, json_.value(key, Json()).dump(), expectation);
  }
  // For a setting that changes the mathematics and that Graft doesn't implement.
  [[noreturn]] void refuse(const std::string& key, std::string_view advice = {}) const {
    throw InputError("{}: {} = {} isn't supported{}{}", place_, key, json_.at(key).dump(), advice.empty() ? "" : "; ",
                     advice);
  }

 private:
  Json json_;
  std::string place_;
};

}  // namespace graft
