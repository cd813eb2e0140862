// Tools and their calls as OpenAI, ShareGPT, Anthropic, Gemini and Bedrock write them, brought to OpenAI's form.
#pragma once

#include "data/shapes/fields.h"

namespace graft::data {

// Each of these takes a list or one entry, also as a JSON string, and gives a list.
Json read_tools(const Field& field);
Json read_calls(const Field& field);

}  // namespace graft::data
