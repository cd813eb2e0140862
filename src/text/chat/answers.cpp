#include "text/chat/answers.h"

#include <algorithm>

#include "base/error.h"
#include "text/chat/jinja/strings.h"

namespace graft::text {
namespace {

using jinja::Run;
constexpr size_t kNowhere = std::string_view::npos;

// Where a message's strings went, as indices of runs.
struct Footprint {
  size_t first = kNowhere;
  size_t last = 0;
  size_t count = 0;
  bool has_tool_calls = false;
};

class AnswerLocator {
 public:
  AnswerLocator(const Renderer& renderer, const TurnFormat& format, const Conversation& conversation,
                const jinja::Text& text)
      : renderer_(renderer),
        format_(format),
        conversation_(conversation),
        text_(text.view()),
        runs_(text.runs()),
        footprints_(conversation.turns.size()) {
    for (size_t i = 0; i < runs_.size(); ++i) {
      const std::optional<size_t> message = message_of(runs_[i].origin);
      if (!message) continue;
      Footprint& footprint = footprints_[*message];
      footprint.first = std::min(footprint.first, i);
      footprint.last = i;
      ++footprint.count;
      footprint.has_tool_calls |= runs_[i].origin == origin_of(*message, true);
    }
  }

  void require_answers_rendered() const {
    for (size_t message = 0; message < footprints_.size(); ++message) {
      const Conversation::Turn& turn = conversation_.turns[message];
      if (!turn.by_assistant) continue;
      if (turn.has_tool_calls && !footprints_[message].has_tool_calls) {
        throw InputError("{}: the template leaves out the tool calls of message {}; use one that renders tool calls",
                         renderer_.compiled().place(), message + 1);
      }
      if (turn.has_content && footprints_[message].count == 0) fail(message, "the template drops or rewrites it");
    }
  }

  std::vector<Span> from_origins() const {
    std::vector<Span> answers;
    for (size_t message = 0; message < footprints_.size(); ++message) {
      if (!conversation_.turns[message].by_assistant) continue;
      answers.push_back(locate(message, answers.empty() ? 0 : answers.back().end));
    }
    return answers;
  }

  // The blocks are taken as they are, but one that stops short of its turn's end token is stretched to it.
  std::vector<Span> from_tags(const std::vector<std::pair<size_t, size_t>>& blocks) const {
    std::vector<Span> answers;
    bool turn_is_open = false;
    for (size_t i = 0; i < blocks.size(); ++i) {
      const auto [begin, end] = blocks[i];
      if (!turn_is_open || answers.back().end != begin) answers.push_back({begin, begin});
      answers.back().end = end;
      turn_is_open = false;
      if (find_closing(begin, end) != kNowhere) continue;

      const auto input = std::ranges::partition_point(runs_, [&](const Run& run) { return run.end <= end; });
      // A block for what ends the whole chat, such as Phi-3's EOS, is no turn.
      const bool is_trailer = begin < end && end == text_.size() && !runs_.empty() && runs_.back().end < begin;
      const size_t next_input = input == runs_.end() ? text_.size() : input->begin;
      const size_t next_block = i + 1 < blocks.size() ? blocks[i + 1].first : kNowhere;
      if (const size_t closed = find_closing(end, std::min(next_input, next_block)); closed != kNowhere) {
        answers.back().end = closed;
      } else if (next_block <= next_input) {
        turn_is_open = true;
      } else if (!format_.closing.empty() && !is_trailer) {
        throw InputError("{}: a generation block is not followed by the end token {}; put it inside the block",
                         renderer_.compiled().place(), format_.closing);
      }
    }
    return answers;
  }

 private:
  [[noreturn]] void fail(size_t message, std::string_view cause) const {
    throw InputError(
        "{}: can't tell where the answer of message {} is: {}; use another template, or mark answers with "
        "{{% generation %}}",
        renderer_.compiled().place(), message + 1, cause);
  }

  // The template's own text between run `index` and the one before. The index may be one past the last.
  Span gap_before(size_t index) const {
    return {index == 0 ? 0 : runs_[index - 1].end, index < runs_.size() ? runs_[index].begin : text_.size()};
  }

  std::string_view part(size_t begin, size_t end) const { return begin < end ? text_.substr(begin, end - begin) : ""; }

  // The end of the first closing that the template wrote within [begin, end).
  size_t find_closing(size_t begin, size_t end) const {
    size_t index =
        std::ranges::partition_point(runs_, [&](const Run& run) { return run.begin <= begin; }) - runs_.begin();
    for (; index <= runs_.size() && gap_before(index).begin < end; ++index) {
      const size_t from = std::max(begin, gap_before(index).begin);
      const std::string_view gap = part(from, std::min(end, gap_before(index).end));
      size_t closed = kNowhere;
      for (const std::string* closing : {&format_.closing, &format_.last_closing}) {
        const size_t found = closing->empty() ? kNowhere : jinja::find_bytes(gap, *closing);
        if (found != kNowhere) closed = std::min(closed, from + found + closing->size());
      }
      if (closed != kNowhere) return closed;
    }
    return kNowhere;
  }

  // `floor` is the end of the previous answer.
  Span locate(size_t message, size_t floor) const {
    const Footprint& own = footprints_[message];
    const bool visible = own.count > 0;
    if (visible && own.last - own.first + 1 != own.count) fail(message, "the template mixes it with other messages");

    size_t gap = own.first;  // The answer starts in the gap before this run.
    size_t begin = visible ? after_header(std::max(floor, gap_before(gap).begin), gap_before(gap).end) : kNowhere;
    if (begin == kNowhere) begin = after_prompt(message, gap);
    if (begin < floor || (visible && gap != own.first)) fail(message, "the template changes the order of the messages");
    if (part(begin, gap_before(gap).end).starts_with(format_.prefill)) begin += format_.prefill.size();

    const size_t content_end = visible ? runs_[own.last].end : begin;
    const size_t end = find_closing(begin, gap_before(visible ? own.last + 1 : gap).end);
    if (end != kNowhere) {
      if (end <= content_end) fail(message, "the template goes on with it after its end token");
      return {begin, end};
    }
    const std::string& closing = message + 1 == footprints_.size() ? format_.last_closing : format_.closing;
    if (!closing.empty()) fail(message, fmt::format("the template does not end it with {}", closing));
    if (own.has_tool_calls) fail(message, "nothing marks the end of its tool calls");
    return {begin, content_end};
  }

  size_t after_header(size_t begin, size_t end) const {
    const size_t found = format_.header.empty() ? kNowhere : jinja::find_last_bytes(part(begin, end), format_.header);
    return found == kNowhere ? kNowhere : begin + found + format_.header.size();
  }

  // With no header to go by, the answer starts where the prompt for it ends. Only what follows the prompt's last
  // input is compared, as the earlier text may change when the chat goes on. Sets `gap` to the run after that input.
  size_t after_prompt(size_t message, size_t& gap) const {
    if (message == 0) fail(message, "nothing comes before it");
    const jinja::Text prompt = renderer_.render(conversation_, message, true).text;
    gap = std::min(gap, runs_.size());
    if (prompt.runs().empty()) {
      gap = 0;
    } else {
      const jinja::Origin anchor = prompt.runs().back().origin;
      while (gap > 0 && runs_[gap - 1].origin != anchor) --gap;
      if (gap == 0 || anchor == jinja::kMixedOrigin)
        fail(message, "the template drops or rewrites the message before it");
    }

    std::string opening(text_after_inputs(prompt));
    if (opening.ends_with(format_.prefill)) opening.resize(opening.size() - format_.prefill.size());
    if (!format_.header_is_prompted) opening += format_.header;
    const Span span = gap_before(gap);
    if (!part(span.begin, span.end).starts_with(opening)) fail(message, "the chat does not continue the prompt for it");
    return span.begin + opening.size();
  }

  const Renderer& renderer_;
  const TurnFormat& format_;
  const Conversation& conversation_;
  std::string_view text_;
  const std::vector<Run>& runs_;
  std::vector<Footprint> footprints_;  // One for each message.
};

}  // namespace

std::vector<Span> locate_answers(const Renderer& renderer, const TurnFormat& format, const Conversation& conversation,
                                 const jinja::Rendering& rendering) {
  const AnswerLocator locator(renderer, format, conversation, rendering.text);
  locator.require_answers_rendered();
  const bool tagged = renderer.compiled().has_generation_tags() && !rendering.generated_elsewhere;
  return tagged ? locator.from_tags(rendering.generated) : locator.from_origins();
}

std::vector<size_t> omitted_contents(const Conversation& conversation, const jinja::Text& text) {
  std::vector<bool> shown(conversation.turns.size());
  for (const Run& run : text.runs()) {
    if (run.origin == jinja::kMixedOrigin) return {};  // It may hold any of them.
    if (const auto message = message_of(run.origin); message && run.origin == origin_of(*message, false))
      shown[*message] = true;
  }
  std::vector<size_t> omitted;
  for (size_t message = 0; message < shown.size(); ++message) {
    if (conversation.turns[message].has_content && !shown[message]) omitted.push_back(message);
  }
  return omitted;
}

}  // namespace graft::text
