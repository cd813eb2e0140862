// A command's options. Each is declared once, and is both a flag (--batch-size) and a key of --config (batch_size).
#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/json.h"

namespace graft::cli {

struct Option {
  // What the target holds when it is declared is the default.
  using Target = std::variant<bool*, int64_t*, double*, std::string*, std::vector<std::string>*, std::optional<bool>*,
                              std::optional<int64_t>*, std::optional<double>*, std::optional<std::string>*>;

  std::string name;  // "batch-size"
  Target target;
  std::string help;
  std::string placeholder;           // For --help: "N".
  std::vector<std::string> choices;  // Empty for any.
  double least = 0;                  // Numbers lie in [least, below).
  double below = 1e15;
  bool required = false;
  bool affects_result = true;  // If so, a resumed run must have the same value.
  std::vector<std::string> aliases;

  std::string key() const;
  Json value() const;  // Null if it is unset.
};

struct Usage {
  std::string command;
  std::string summary;
  std::string example;
};

// A flag that makes some keys of --config moot, because it is their alternative: --epochs, and the file's max_steps.
// Each entry is an option's name, or "name=value" if only that value is meant.
struct Precedence {
  std::string flag;
  std::vector<std::string> over_keys;
};

using Options = std::vector<Option>;
using Arguments = std::span<const std::string>;

// Sets the targets from --config and then from the flags, which win. Returns false if it printed --help instead.
[[nodiscard]] bool parse_options(const Usage& usage, const Options& options, Arguments arguments,
                                 const std::vector<Precedence>& precedences = {});

// A file that --config reads back. `instead` has values, by option name, to write in place of the targets'.
std::string to_yaml(const Options& options, const Json& instead = Json::object());

// "; did you mean X?", or nothing if no name is close.
std::string suggestion(std::string_view word, const std::vector<std::string>& names, std::string_view prefix = "");

// "2.5GiB", "800MB", "2G" (binary, as for containers' limits) or bytes.
int64_t parse_size(const std::string& text, std::string_view flag);

}  // namespace graft::cli
