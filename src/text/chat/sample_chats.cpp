#include "text/chat/sample_chats.h"

#include "base/error.h"

namespace graft::text {
namespace {

Json sample_tools() {
  return parse_json(R"([{"type": "function", "function": {"name": "look", "description": "Looks it up.", "parameters":
    {"type": "object", "properties": {"query": {"type": "string", "description": "What."}}, "required": ["query"]}}}])",
                    "sample tools");
}

}  // namespace

Json sample_turn(const char* role, const char* content) { return {{"role", role}, {"content", content}}; }

Json sample_calls(size_t count, const char* id) {
  Json call = {{"type", "function"}, {"function", {{"name", "look"}, {"arguments", {{"query", kSampleArgument}}}}}};
  if (id != nullptr) call["id"] = id;
  Json message = sample_turn("assistant", "");
  message["tool_calls"] = Json(count, call);
  return message;
}

Json sample_result(const char* id) {
  Json message = sample_turn("tool", kSampleResult);
  if (id != nullptr) message["tool_call_id"] = id;
  return message;
}

Json with_thought(Json message) {
  message[kReasoningKey] = kSampleThought;
  return message;
}

std::string SampleRenderer::render(const std::vector<Json>& turns, bool add_generation_prompt) const {
  Chat chat{.arguments = arguments};
  if (with_system) chat.messages.push_back(sample_turn("system", kSampleSystem));
  chat.messages.push_back(sample_turn("user", kSampleQuestion));
  for (const Json& turn : turns) chat.messages.push_back(turn);
  if (with_tools || (!turns.empty() && turns[0].contains("tool_calls"))) chat.tools = sample_tools();
  chat = restyled(std::move(chat), style);
  try {
    return renderer->render(Conversation(chat), chat.messages.size(), add_generation_prompt).text.release();
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace graft::text
