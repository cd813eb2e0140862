// Option tables. An option is declared once, beside the field that it sets. Every way of setting it comes from that
// entry: the flag (--batch-size), the key of a YAML file (batch_size), the help text and the line in run.yaml.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/json.h"

namespace graft {

struct Option {
  // The field that the option sets. Its value at the time of the declaration is the default.
  using Target = std::variant<bool*, int64_t*, double*, std::string*, std::vector<std::string>*, std::optional<bool>*,
                              std::optional<int64_t>*, std::optional<double>*, std::optional<std::string>*>;

  std::string name;  // "batch-size"
  Target target;
  std::string help;
  std::string placeholder;           // Stands for the value in the help text: "N".
  std::vector<std::string> choices;  // If empty, any value is allowed.
  double least = 0;                  // Numbers lie in [least, below).
  double below = 1e15;
  bool required = false;
  bool affects_result = true;  // If so, a resumed run must have the same value.
  std::vector<std::string> aliases;

  std::string key() const;  // "batch_size"
  Json value() const;       // Null if the option is unset.
  // Parses and checks `words`, and stores them in the target. Errors start with `place`, such as "run.yaml:7: lr".
  void set(const std::vector<std::string>& words, const std::string& place) const;
};

using Options = std::vector<Option>;

// Says that an option given directly cancels some keys of a YAML file, because it is their alternative: `epochs`
// cancels the file's max_steps. Each string is an option's name, or "name=value" if only that value is meant.
struct Precedence {
  std::string given;
  std::vector<std::string> cancelled_keys;
};

// Reads "2.5GiB", "800MB", "2G" (binary, as in containers' limits) or a number of bytes. Errors start with `place`.
int64_t parse_size(const std::string& text, std::string_view place);

}  // namespace graft
