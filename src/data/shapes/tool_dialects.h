// Converts tools and tool calls from ShareGPT's, Anthropic's, Gemini's and Bedrock's forms to OpenAI's.
#pragma once

#include "data/shapes/fields.h"

namespace graft::data {

// Each of these takes a list or one entry, also as a JSON string, and gives a list.
Json read_tools(const Field& field);
Json read_calls(const Field& field);

}  // namespace graft::data
