#pragma once

#include "base/json.h"

namespace graft::data {

// What rewards are told about a row.
struct RewardInputs {
  Json prompt;   // Text, or a list of messages if the row is a chat.
  Json answer;   // The text of the row's own answer, or null.
  Json columns;  // The row's columns, as its file has them.

  static RewardInputs parse(std::string_view text) {
    Json parts = Json::parse(text);
    return {std::move(parts[0]), std::move(parts[1]), std::move(parts[2])};
  }
  std::string text() const { return Json::array({prompt, answer, columns}).dump(); }
};

}  // namespace graft::data
