// Regular expressions that users give, in the syntax that Perl and Python share.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

namespace graft::text {

class Regex {
 public:
  // Throws an InputError if the pattern isn't valid.
  explicit Regex(std::string_view pattern);

  // Returns the matches, which don't overlap. Throws an Error if the search takes too many steps.
  std::vector<std::string_view> find_all(std::string_view text) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace graft::text
