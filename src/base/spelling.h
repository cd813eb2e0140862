// Names an option in a message or a help text, spelt as the running program's users type it.
//
//   throw InputError("{}: the model has only {} positions", spell("max-length", length), positions);
//   log::warn("the loss is rising; lower {}", spell("lr"));
//   {.name = "max-steps", .help = "The number of steps, in place of " + spell("epochs")}
//
// `graft` prints "--max-length 4096" and "--lr", and `tune` prints "tokenizer.max_seq_len=4096" and "optimizer.lr".
// The result is plain text, so a message can be wrapped, sent or stored as it is, and the user's own text in it is
// never rewritten. Pass the option's name as a literal, so that tests/cli/test_help.py can check that it exists.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>

namespace graft {

// The program's spelling of an option, with its value if there is one. The default is the flag. A program whose users
// set options in another way defines this function itself, as cli/tune/spelling.cpp does, and the linker takes that.
std::string program_spelling(std::string_view option, const std::optional<std::string>& value);

// `option` is the name in the option's table, such as "batch-size".
inline std::string spell(std::string_view option) { return program_spelling(option, std::nullopt); }

template <class Value>
std::string spell(std::string_view option, const Value& value) {
  return program_spelling(option, fmt::format("{}", value));
}

}  // namespace graft
