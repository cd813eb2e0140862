#include "text/chat/turn_format.h"

#include "text/chat/end_tokens.h"
#include "text/chat/sample_chats.h"

namespace graft::text {
namespace {

// Finds a form of sample chat that the template accepts. Some insist on tools, on a system turn, or on content that is
// a list of parts.
std::optional<SampleRenderer> working_sample_renderer(const Renderer& renderer, bool for_tools) {
  for (const SampleRenderer& samples :
       {SampleRenderer{.renderer = &renderer, .with_tools = for_tools},
        SampleRenderer{.renderer = &renderer, .with_tools = !for_tools},
        SampleRenderer{.renderer = &renderer, .with_tools = for_tools, .with_system = true},
        SampleRenderer{&renderer, {.content_as_parts = true}, for_tools}}) {
    if (mentions(samples.render({sample_turn("assistant", kSampleAnswer)}), kSampleAnswer)) return samples;
  }
  return std::nullopt;
}

void learn_call_style(SampleRenderer& samples) {
  MessageStyle& style = samples.style;
  const auto exchange = [&](const char* id) { return samples.render({sample_calls(1, id), sample_result(id)}, true); };
  constexpr const char* kStrictId = "abcdefghi";
  for (const bool null_content : {false, true}) {
    for (const bool as_text : {false, true}) {
      style.arguments_as_text = as_text;
      style.calls_need_null_content = null_content;
      const std::string text = exchange(kStrictId);
      if (!mentions(text, kSampleArgument)) continue;
      if (exchange("call_1").empty()) {
        style.call_ids = MessageStyle::CallIds::kNineCharacters;
      } else if (exchange(nullptr) != text) {
        style.call_ids = MessageStyle::CallIds::kRequired;
      }
      return;
    }
  }
  style.arguments_as_text = style.calls_need_null_content = false;  // The template writes no calls.
}

void learn_reasoning_key(SampleRenderer& samples) {
  for (const char* key : {kReasoningKey, "thinking", "reasoning"}) {
    samples.style.reasoning_key = key;
    for (const Json& turn : {sample_turn("assistant", kSampleAnswer), sample_calls(1)}) {
      if (mentions(samples.render({with_thought(turn)}), kSampleThought)) return;
    }
  }
  samples.style.reasoning_key = kReasoningKey;
}

std::string learn_reasoning_switch(SampleRenderer samples, const std::optional<ReasoningMarkers>& markers) {
  const auto is_off = [&] { return block_at_end_of(samples.prompt(), markers) == ReasoningBlock::kClosed; };
  if (!is_off()) return {};
  for (const char* name : {"enable_thinking", "thinking"}) {
    samples.arguments = {{name, true}};
    if (!is_off()) return name;
  }
  return {};
}

}  // namespace

TurnFormat learn_turn_format(const Renderer& renderer, std::string_view source, bool for_tools,
                             const Tokenizer& tokenizer, const std::vector<int32_t>& model_stops) {
  TurnFormat format{.reasoning = reasoning_markers_in(source)};
  const auto add_stop = [&](std::optional<int32_t> id) -> std::optional<StopToken> {
    if (!id || *id < 0 || *id >= tokenizer.size() || !tokenizer.is_added(*id)) return std::nullopt;
    return format.stops.emplace_back(StopToken{*id, tokenizer.decode({*id})});
  };
  for (const int32_t id : model_stops) add_stop(id);

  std::optional<SampleRenderer> samples = working_sample_renderer(renderer, for_tools);
  if (!samples) return format;  // The template may still take other chats than the samples.
  SampleRenderer instructed = *samples;
  instructed.with_system = true;
  samples->style.system_opens_user_turn = !mentions(instructed.prompt(), kSampleSystem);
  learn_call_style(*samples);
  learn_reasoning_key(*samples);
  format.style = samples->style;
  format.reasoning_switch = learn_reasoning_switch(*samples, format.reasoning);

  const EndTokens ends = find_end_tokens(*samples, tokenizer, model_stops);
  format.end_of_answer = add_stop(ends.of_answer);
  format.end_of_calls = add_stop(ends.of_calls);
  return format;
}

}  // namespace graft::text
