// Jinja over the columns of a row: --prompt-template and --completion-template.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace graft::jinja {
class Template;
}

namespace graft::text {

// Each column is a variable. It is also an item of `row`, for names such as row["Ticket subject"]. The class is cheap
// to copy, and safe to use from many threads.
class RowTemplate {
 public:
  // `place` names the template in error messages.
  RowTemplate(std::string_view source, std::string place);

  // The variables that the template reads and never sets, which must therefore be columns.
  const std::vector<std::string>& required_columns() const { return required_; }
  // Whether the template names this column, or takes `row` as a whole.
  bool reads(std::string_view column) const;
  // `row` must be an object. A null column is undefined: it is false, and prints as nothing.
  std::string render(const Json& row) const;

 private:
  std::shared_ptr<const jinja::Template> template_;
  std::vector<std::string> variables_;
  std::vector<std::string> required_;
  std::vector<std::string> items_of_row_;
  bool reads_whole_row_ = false;
};

}  // namespace graft::text
