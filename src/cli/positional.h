#pragma once

#include <algorithm>

#include "cli/arguments.h"

namespace graft::cli {

// Makes the first word that is neither a flag nor a flag's value the value of the option `name`.
inline std::vector<std::string> with_positional_as(const std::string& name, Arguments arguments,
                                                   const Options& options) {
  std::vector<std::string> words(arguments.begin(), arguments.end());
  const auto takes_value = [&](const std::string& flag) {
    const auto option = std::ranges::find(options, flag, [](const Option& each) { return "--" + each.name; });
    return option == options.end() ? flag.find('=') == std::string::npos
                                   : !std::holds_alternative<bool*>(option->target);
  };
  for (size_t i = 0; i < words.size(); i += takes_value(words[i]) ? 2 : 1) {
    if (words[i].starts_with('-')) continue;
    words[i] = "--" + name + "=" + words[i];
    break;
  }
  return words;
}

}  // namespace graft::cli
