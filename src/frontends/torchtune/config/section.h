#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "frontends/torchtune/config/config.h"
#include "options/suggestion.h"

namespace graft::torchtune {

// A mapping of a config. It remembers which keys were asked for, so that no other key is silently ignored.
// Null counts as absent, and errors name keys as an override does.
class Section {
 public:
  using Names = std::initializer_list<std::string_view>;

  explicit Section(const Json& json, std::string path = "") : json_(json), path_(std::move(path)) {
    if (!json.is_object()) throw InputError("{} is {}, but must be a section of keys", path_, json.dump());
  }

  std::string name(std::string_view key) const { return fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key); }
  bool has(const std::string& key) {
    known_.emplace(key);
    return json_.contains(key) && !json_[key].is_null();
  }
  const Json& at(const std::string& key) {
    if (!has(key)) throw InputError("{0} is missing; add it to the config, or give {0}=VALUE", name(key));
    return json_[key];
  }
  Section section(const std::string& key) { return Section(at(key), name(key)); }

  bool flag(const std::string& key, bool otherwise = false) {
    return has(key) ? checked(key, at(key).is_boolean(), "True or False").get<bool>() : otherwise;
  }
  std::string text(const std::string& key) { return checked(key, at(key).is_string(), "text"); }
  std::optional<std::string> optional_text(const std::string& key) {
    return has(key) ? std::optional(text(key)) : std::nullopt;
  }
  // A single string counts as a list of one.
  std::vector<std::string> texts(const std::string& key) {
    const Json list = at(key).is_array() ? at(key) : Json::array({at(key)});
    checked(key, std::ranges::all_of(list, &Json::is_string), "a list of texts");
    return list.get<std::vector<std::string>>();
  }
  std::string choice(const std::string& key, Names choices) {
    std::string value = text(key);
    if (std::ranges::find(choices, value) == choices.end())
      throw InputError("{}={} isn't supported; these are: {}", name(key), value, fmt::join(choices, ", "));
    return value;
  }
  std::optional<int64_t> count(const std::string& key, int64_t least = 1, int64_t most = 1'000'000'000) {
    if (!has(key)) return std::nullopt;
    const Json& value = at(key);
    return checked(key, value.is_number_integer() && value >= least && value <= most,
                   fmt::format("a whole number from {} to {}", least, most))
        .get<int64_t>();
  }
  double number(const std::string& key, double otherwise, double below = 1e9) {
    if (!has(key)) return otherwise;
    const Json& value = at(key);
    return checked(key, value.is_number() && value >= 0 && value < below, fmt::format("a number in [0, {})", below));
  }

  const Json& checked(const std::string& key, bool holds, std::string_view expectation) {
    if (!holds) throw InputError("{} is {}, but must be {}", name(key), at(key).dump(), expectation);
    return at(key);
  }
  // Checks a key that would change the result, and that is implemented only with this value.
  void only(const std::string& key, const Json& usual = nullptr) {
    if (has(key) && at(key) != usual)
      throw InputError("{}={} isn't supported; leave it out", name(key), at(key).dump());
  }
  // Accepts keys that don't change the result.
  void accept(Names keys) {
    for (const std::string_view key : keys) known_.emplace(key);
  }

  std::vector<std::string> unread() const {
    std::vector<std::string> keys;
    for (const auto& entry : json_.items()) {
      if (!known_.contains(entry.key())) keys.push_back(entry.key());
    }
    return keys;
  }
  std::string did_you_mean(const std::string& key) const {
    return suggestion(key, {known_.begin(), known_.end()}, name(""));
  }
  // A stricter did_you_mean, for callers that refuse a key only if it looks misspelt. The known key must also have the
  // same first two letters, or contain `key`.
  std::string near_miss(const std::string& key) const {
    std::vector<std::string> alike;
    std::ranges::copy_if(known_, std::back_inserter(alike), [&](const std::string& known) {
      return known.starts_with(key.substr(0, 2)) || known.find(key) != std::string::npos;
    });
    return alike.empty() ? "" : suggestion(key, alike, name(""));
  }
  void refuse_unread() const {
    for (const std::string& key : unread()) {
      const std::string advice = did_you_mean(key);
      throw InputError("{} isn't supported{}", name(key), advice.empty() ? "; leave it out" : advice);
    }
  }

 private:
  const Json& json_;
  std::string path_;
  std::set<std::string> known_;
};

}  // namespace graft::torchtune
