// Reads rows that compare answers. Each answer becomes the record that supervised training would make of it.
#pragma once

#include "data/shapes/record.h"

namespace graft::data {

struct JudgedAnswer {
  Record record;
  bool is_good = true;
};

// `row` has been prepared by `columns`. Returns the chosen answer and then the rejected one, or nothing if the row has
// neither. `has_template` says whether the model can be given a chat.
std::vector<JudgedAnswer> read_pair(Json row, const Columns& columns, bool has_template);

// Reads a row that has one answer, and a label that says whether it is good.
JudgedAnswer read_labelled_answer(Json row, const Columns& columns);

}  // namespace graft::data
