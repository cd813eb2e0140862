#include "text/chat/reasoning.h"

#include <array>

#include "text/chat/jinja/unicode.h"

namespace graft::text {

std::optional<ReasoningMarkers> reasoning_markers_in(std::string_view template_source) {
  constexpr std::array<ReasoningMarkers, 3> kKnown = {
      {{"<think>", "</think>", "\n\n"}, {"<|channel>thought", "<channel|>", ""}, {"[THINK]", "[/THINK]", ""}}};
  const auto mentions = [&](std::string_view marker) { return template_source.find(marker) != std::string_view::npos; };
  for (const ReasoningMarkers& markers : kKnown) {
    if (mentions(markers.open) || mentions(markers.close)) return markers;
  }
  return std::nullopt;
}

ReasoningBlock block_at_end_of(std::string_view prompt, const std::optional<ReasoningMarkers>& markers) {
  if (!markers) return ReasoningBlock::kAbsent;
  prompt = jinja::without_trailing_space(prompt);
  if (prompt.ends_with(markers->close)) return ReasoningBlock::kClosed;
  return prompt.ends_with(markers->open) ? ReasoningBlock::kOpen : ReasoningBlock::kAbsent;
}

std::optional<InlineReasoning> split_reasoning(std::string_view content, const ReasoningMarkers& markers) {
  const size_t close = content.find(markers.close);
  if (close == std::string_view::npos) return std::nullopt;
  size_t begin = 0;
  if (const size_t open = content.find(markers.open); open < close) {
    // A marker in the middle of the text is only being mentioned.
    if (open != jinja::skip_space(content)) return std::nullopt;
    begin = open + markers.open.size();
  }
  const size_t end = close + markers.close.size();
  const size_t answer = jinja::skip_space(content, end);
  return InlineReasoning{content.substr(begin, close - begin), content.substr(end, answer - end),
                         content.substr(answer)};
}

}  // namespace graft::text
