// A turn's content: text, or a list of parts as OpenAI, Anthropic, Gemini, Bedrock and Axolotl write them.
#pragma once

#include <optional>

#include "data/shapes/fields.h"
#include "data/shapes/ignored_columns.h"
#include "text/chat/chat.h"

namespace graft::data {

struct Content {
  std::string text;
  std::string reasoning;
  Json calls = Json::array();
  Json results = Json::array();               // Tool messages, which some dialects put in a user's turn.
  std::vector<text::AnswerMask::Part> parts;  // The reasoning and the text, if they were given in parts.
};

Content read_content(const Field& field, const IgnoredColumns& ignored);

// Returns a tool's result as text. A structured result that isn't a list of text parts is written as JSON.
std::string read_result(const Field& field);

// Whether this key, such as "weight", says if a turn or a part of one is to be trained.
bool is_training_mark(std::string_view key);
// Returns whether the object is to be trained, or nothing if it has no such key.
std::optional<bool> read_training_mark(const Json& object, const IgnoredColumns& ignored);

// Whether a column or key of this name holds an image, a sound or a video.
bool is_media_name(std::string_view name);

}  // namespace graft::data
