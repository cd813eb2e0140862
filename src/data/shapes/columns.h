// Which columns of a row mean what.
#pragma once

#include <map>

#include <string>
#include <vector>

#include "data/shapes/fields.h"
#include "data/shapes/ignored_columns.h"
#include "text/chat/row_template.h"

namespace graft::data {

enum class Shape { kTokens, kChat, kPair, kText };

// The columns of one shape. An empty name is a part that the shape lacks.
struct Layout {
  Shape shape;
  std::string main;    // The token ids, the turns, the prompt or the text.
  std::string answer;  // The answer of a pair.
  std::string input;   // This column and those below are optional.
  std::string system;
  std::string tools;
  std::string history;
  std::string reasoning;
  std::string labels;
  bool takes_context = true;      // Whether a column named "context" joins a pair's prompt.
  bool continues_prompt = false;  // Whether the answer is a completion, which follows its prompt as it is written.

  std::string name() const { return answer.empty() ? main : main + " + " + answer; }
};

// The names of the column that holds the system prompt.
inline constexpr std::initializer_list<std::string_view> kSystemColumns = {"system", "system_prompt", "system_message",
                                                                           "system_instruction", "systemInstruction"};

// The values of the options. Each may be empty.
struct ColumnOptions {
  std::string map;  // The `columns` option: "prompt=question,completion=answer".
  std::string prompt_template;
  std::string completion_template;
  std::string ignored;
};

// With kPrompt, a row is to be answered, so its own answer may be missing, and is never read.
enum class Wanted { kAnswer, kPrompt };

enum class PreferencePart { kChosen, kRejected, kLabel };

class Columns {
 public:
  struct Named {
    std::string column;
    std::string option;
  };

  explicit Columns(const ColumnOptions& options);

  // Whether this name in a table shows that its line is the header.
  bool is_known(std::string_view name) const;
  const IgnoredColumns& ignored() const { return ignored_; }
  bool is_read_by_template(std::string_view name) const;
  // The columns that the options name. Some row must have each, or it is misspelt.
  const std::vector<Named>& named() const { return named_; }

  // Empties the columns that are ignored, and adds what the templates make of the rest as columns of their own.
  void prepare(Json& row, Wanted wanted = Wanted::kAnswer) const;
  // Returns the first layout whose required columns have values in a prepared row.
  const Layout& recognise(const Json& row, Wanted wanted = Wanted::kAnswer) const;
  // Returns the layout of a prepared row's prompt, or null if it has none.
  const Layout* recognise_prompt(const Json& row) const;
  // Returns the field that holds a part of a preference row, or null.
  const Field* find(const Json& row, PreferencePart part) const;
  bool has_completion_template() const;
  // Whether only `usual` recognises the row. A run's remembered options don't apply to a file of a known shape
  // that lacks their columns.
  bool yields_to(const Columns& usual, const Json& row, Wanted wanted = Wanted::kAnswer) const;

 private:
  std::string take_preference_columns(std::string_view map);

  std::map<PreferencePart, std::string> preference_columns_;  // Only those that the `columns` option names.
  IgnoredColumns ignored_;
  std::vector<std::pair<std::string, text::RowTemplate>> templates_;  // Each has the name of its option.
  std::vector<Layout> layouts_;
  std::vector<Named> named_;
};

// Whether this column holds the output of the prompt template or the completion template, and so isn't the file's.
bool is_rendered_column(std::string_view name);

// Lists a row's columns for a message: "id", "question", "answer".
std::string list_columns(const Json& row);

}  // namespace graft::data
