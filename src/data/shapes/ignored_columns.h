// The columns, and the keys of turns, that the user allows to go unread.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "data/names.h"

namespace graft::data {

// A row has a part that would go unread. The row isn't at fault, so it is never skipped as a bad row.
class UnreadPart : public InputError {
 public:
  using InputError::InputError;
};

class IgnoredColumns {
 public:
  IgnoredColumns() = default;
  // Takes a list such as "id,notes", or "all".
  explicit IgnoredColumns(std::string_view option);

  // Whether the option names this column or key of a turn, which is then never read.
  bool names(std::string_view name) const {
    return std::ranges::any_of(names_, [&](const std::string& each) { return same_name(each, trimmed(name)); });
  }
  // Whether every column that has no use may go unread.
  bool allows_all() const { return all_; }
  // Returns the option, as the user would type it, that ignores these columns as well as the present ones.
  std::string option_with(const std::vector<std::string>& more) const;

 private:
  std::vector<std::string> names_;
  bool all_ = false;
};

// Quotes a word for a shell.
std::string shell_quoted(std::string_view word);

}  // namespace graft::data
