// Finds the block, such as <think>...</think>, in which a model reasons before it answers.
#pragma once

#include <optional>
#include <string_view>

namespace graft::text {

struct ReasoningMarkers {
  std::string_view open;       // "<think>"
  std::string_view close;      // "</think>"
  std::string_view separator;  // What usually stands between the block and the answer.
};

// Returns the markers that a template's source mentions, if any.
std::optional<ReasoningMarkers> reasoning_markers_in(std::string_view template_source);

// The state of the reasoning block at the end of a generation prompt.
enum class ReasoningBlock {
  kAbsent,  // The model may open one.
  kOpen,    // The model must close it before it answers.
  kClosed,  // Reasoning is turned off.
};

ReasoningBlock block_at_end_of(std::string_view prompt, const std::optional<ReasoningMarkers>& markers);

// The parts of an answer whose content starts with its reasoning.
struct InlineReasoning {
  std::string_view reasoning;  // Between the markers, as written.
  std::string_view separator;
  std::string_view answer;
};

// Returns nothing if `content` doesn't start with reasoning. The opening marker may be missing, as it is from a model's
// reply to a prompt that opens the block.
std::optional<InlineReasoning> split_reasoning(std::string_view content, const ReasoningMarkers& markers);

}  // namespace graft::text
