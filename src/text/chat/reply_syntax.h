// How a model lays out reasoning, an answer and tool calls in a reply. It is inferred from the answers that training
// renders for a few sample turns, so a reply is read exactly as it was taught.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "text/chat/chat.h"
#include "text/chat/reasoning.h"

namespace graft::text {

// How values are written, where that isn't JSON.
struct ValueStyle {
  std::string raw_quote;  // If it isn't empty, it surrounds each string, which then has no escapes.
  bool has_bare_keys = false;
  bool sorts_keys = false;
  bool takes_python_words = false;  // True, False and None.
};

// Each text is what the template writes from one variable part of a call to the next. It may hold these two bytes.
inline constexpr char kNameAgain = '\1';
inline constexpr char kCallId = '\2';

struct CallSyntax {
  enum class Arguments {
    kObject,  // One value, in `style`.
    kRaw,     // Keys and values one by one. A string is written as it is, and anything else as JSON.
    kQuoted,  // Keys and values one by one, with strings in quotes, as in Python.
  };

  Arguments arguments = Arguments::kObject;
  std::string opening;                       // From the start of the answer to the first name.
  std::optional<std::string> after_content;  // The same, from the end of some content, if the template allows any.
  std::string to_arguments;                  // From the name to the object, or to the first key.
  std::optional<std::string> to_next_call;   // From the object or the last value, if the template allows more calls.
  std::string to_end;

  // The rest are for keys and values that come one by one.
  std::string to_string, to_value;  // From a key to a value that is a string, and to any other.
  std::string to_next_key;
  std::optional<std::string> empty_to_next_call;  // From the name of a call that has no arguments.
  std::string empty_to_end;
  std::string quote;  // Of a string that is an argument.
  bool escapes = false;
  std::string true_word = "true", false_word = "false", null_word = "null";

  ValueStyle style;  // Of objects, and of what lies inside them and inside lists.
};

// Each marker includes the white space that the template puts around it.
struct ReplySyntax {
  std::string reasoning_open, reasoning_close;    // They are empty if the template has no reasoning.
  std::vector<std::string> content_opens = {""};  // The first is that of an answer with no calls.
  std::string content_close;
  std::vector<CallSyntax> calls;  // The first is the template's. Any other is one that its models are known to write.

  // Reasoning that has none of the known markers is a message of its own, which no prompt opens or closes.
  std::optional<ReasoningMarkers> known_markers;

  // Returns the state of the reasoning block at the end of a prompt.
  ReasoningBlock block_after(std::string_view prompt) const { return block_at_end_of(prompt, known_markers); }
  // Returns all the markers, joined. A special token that they don't hold has no part in a reply's structure.
  std::string all_markers() const;
};

// Returns the answer that training renders for the last of a chat's turns, without its stop token. It returns nothing
// if the template refuses the chat.
using RenderAnswer = std::function<std::optional<std::string>(const Chat& chat)>;

// `known` are the markers that the template's source mentions, and `reasoning_switch` any argument that turns them on.
ReplySyntax learn_reply_syntax(const RenderAnswer& render, const std::optional<ReasoningMarkers>& known,
                               const std::string& reasoning_switch);

// A marker, split around its first and last characters that aren't white space. If it has none, it is all `before`.
struct SpacedMarker {
  explicit SpacedMarker(std::string_view marker);

  std::string_view before, core, after;
};

}  // namespace graft::text
