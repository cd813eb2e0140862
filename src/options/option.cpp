#include "options/option.h"

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace graft {
namespace {

template <class Number>
void read_word(const Option& option, const std::string& word, const std::string& place, Number& out) {
  const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), out);
  if (status != std::errc() || end != word.data() + word.size()) {
    throw InputError("{}: '{}' is not a {}", place, word, std::is_integral_v<Number> ? "whole number" : "number");
  }
  const auto value = static_cast<double>(out);
  if (!(value >= option.least)) throw InputError("{}: {} must be at least {}", place, word, option.least);
  if (!(value < option.below)) throw InputError("{}: {} must be below {}", place, word, option.below);
}

void read_word(const Option& /*option*/, const std::string& word, const std::string& place, bool& out) {
  if (!YAML::convert<bool>::decode(YAML::Node(word), out))
    throw InputError("{}: '{}' is neither true nor false", place, word);
}

void read_word(const Option& option, const std::string& word, const std::string& place, std::string& out) {
  if (!option.choices.empty() && std::ranges::find(option.choices, word) == option.choices.end()) {
    throw InputError("{}: '{}' is not one of {}", place, word, fmt::join(option.choices, ", "));
  }
  if (word.empty()) throw InputError("{}: the value is empty", place);
  out = word;
}

template <class T>
void read_word(const Option& option, const std::string& word, const std::string& place, std::optional<T>& out) {
  read_word(option, word, place, out.emplace());
}

std::string trimmed_in_lower_case(std::string text) {
  constexpr const char* kSpaces = " \t\n\v\f\r";
  text.erase(text.find_last_not_of(kSpaces) + 1);
  text.erase(0, text.find_first_not_of(kSpaces));
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

}  // namespace

std::string Option::key() const {
  std::string spelt = name;
  std::ranges::replace(spelt, '-', '_');
  return spelt;
}

void Option::set(const std::vector<std::string>& words, const std::string& place) const {
  std::visit(
      [&]<class T>(T* field) {
        if constexpr (std::is_same_v<T, std::vector<std::string>>) {
          *field = words;
          for (std::string& word : *field) {
            if (!choices.empty()) read_word(*this, word, place, word);
          }
        } else {
          if (words.size() != 1) throw InputError("{}: takes one value, not {}", place, words.size());
          read_word(*this, words[0], place, *field);
        }
      },
      target);
}

Json Option::value() const {
  return std::visit(
      [](const auto* held) -> Json {
        if constexpr (requires { held->has_value(); }) {
          return held->has_value() ? Json(**held) : Json();
        } else if constexpr (requires { held->empty(); }) {
          return held->empty() ? Json() : Json(*held);
        } else {
          return *held;
        }
      },
      target);
}

int64_t parse_size(const std::string& text, std::string_view place) {
  double amount = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), amount);
  const std::string unit = trimmed_in_lower_case(end);
  if (status == std::errc() && amount > 0) {
    if (unit.empty() || unit == "b") return static_cast<int64_t>(std::min(amount, 1e18));
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string ending = unit.substr(1);
    if (power != std::string::npos && (ending.empty() || ending == "i" || ending == "ib" || ending == "b")) {
      return static_cast<int64_t>(std::min(amount * std::pow(ending == "b" ? 1000 : 1024, power + 1), 1e18));
    }
  }
  throw InputError("{}: '{}' is not a size such as 800MiB or 2.5GiB", place, text);
}

}  // namespace graft
