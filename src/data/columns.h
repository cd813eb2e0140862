// Which columns of a row mean what.
#pragma once

#include <string>
#include <vector>

#include "data/fields.h"

namespace graft::data {

enum class Shape { kTokens, kChat, kPair, kText };

// The columns of one shape. An empty name is a part that the shape lacks.
struct Layout {
  Shape shape;
  std::string main;    // The token ids, the turns, the prompt or the text.
  std::string answer;  // A pair's.
  std::string input;   // Optional, like those below.
  std::string system;
  std::string tools;
  std::string labels;

  std::string name() const { return answer.empty() ? main : main + " + " + answer; }
};

class Columns {
 public:
  // `option` is the value of --columns, or empty to recognise rows by their keys.
  explicit Columns(std::string_view option);

  // Whether a reader has to decode this column.
  bool wants(std::string_view name) const;
  // The first layout whose required columns have values in this row.
  const Layout& recognise(const Json& row) const;
  // Whether leaving this column out deserves a warning.
  bool matters(std::string_view name) const;
  // The columns that --columns names.
  const std::vector<std::string>& named() const { return named_; }

 private:
  std::vector<Layout> layouts_;
  std::vector<std::string> named_;
};

// "id", "question", "answer"
std::string list_columns(const Json& row);

}  // namespace graft::data
