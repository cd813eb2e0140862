// Small made-up chats. What a template writes for them shows what it expects and how it ends a turn (turn_format.h).
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"
#include "text/chat/message_style.h"

namespace graft::text {

// The texts of the sample messages. No template writes these by itself, so they can be searched for in its output.
inline constexpr const char* kSampleQuestion = "Sample question";
inline constexpr const char* kSampleAnswer = "Sample answer";
inline constexpr const char* kSampleFollowUp = "Sample follow-up";
inline constexpr const char* kSampleLastAnswer = "Sample last answer";
inline constexpr const char* kSampleSystem = "Sample rules";
inline constexpr const char* kSampleThought = "Sample thought";
inline constexpr const char* kSampleArgument = "Sample argument";
inline constexpr const char* kSampleResult = "Sample result";

Json sample_turn(const char* role, const char* content);
// An assistant's turn with `count` tool calls, each with this id unless it is null.
Json sample_calls(size_t count, const char* id = nullptr);
Json sample_result(const char* id = nullptr);
// Returns `message` with kSampleThought as its reasoning.
Json with_thought(Json message);

inline bool mentions(std::string_view text, std::string_view word) { return text.find(word) != std::string_view::npos; }

// Renders sample chats in the style that has been inferred so far.
struct SampleRenderer {
  // Renders the sample question followed by `turns`. The result is empty if the template rejects that chat.
  std::string render(const std::vector<Json>& turns, bool add_generation_prompt = false) const;
  std::string prompt() const { return render({}, true); }

  const Renderer* renderer = nullptr;
  MessageStyle style;
  bool with_tools = false;
  bool with_system = false;
  Json arguments;
};

}  // namespace graft::text
