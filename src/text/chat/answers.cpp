#include "text/chat/answers.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/spelling.h"
#include "text/chat/coverage.h"
#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string_view text_under(const Json& message, std::string_view key) {
  const auto found = message.find(key);
  return found != message.end() && found->is_string() ? found->get_ref<const std::string&>() : std::string_view();
}

std::string_view without_outer_space(std::string_view text) {
  return jinja::without_trailing_space(text.substr(jinja::skip_space(text)));
}

// Extracts one answer by comparing two renderings: the prompt for the answer, and the chat that ends in that answer.
// Neither can be taken from a rendering of the whole chat, because a template may rewrite earlier turns once the chat
// goes on.
class AnswerWriter {
 public:
  AnswerWriter(const Renderer& renderer, const TurnFormat& format, const Conversation& conversation,
               const Json& message, size_t index, const jinja::Text& prompt)
      : renderer_(renderer),
        format_(format),
        index_(index),
        has_calls_(message.contains("tool_calls")),
        prompt_(prompt),
        block_(block_at_end_of(text_after_inputs(prompt), format.reasoning)),
        reasoning_(without_outer_space(text_under(message, format.style.reasoning_key))) {
    // Gemma 4's template writes these results in the middle of the answer, where they would be trained.
    if (!message.value("tool_responses", Json()).empty()) {
      throw InputError(
          "message {} has tool_responses, which the model must not learn to write; give each result as a message of "
          "its own, with the role tool",
          index + 1);
    }
    if (format.reasoning && reasoning_.empty())
      inline_ = split_reasoning(text_under(message, "content"), *format.reasoning);
    // Reasoning that is inline in the content is moved to its own key, because templates otherwise drop it or write an
    // empty reasoning block before it.
    if (inline_) {
      reasoning_ = without_outer_space(inline_->reasoning);
      Json split = message;
      split["content"] = inline_->answer;
      if (!reasoning_.empty()) split[format.style.reasoning_key] = reasoning_;
      with_split_reasoning_ = conversation.ending_in(index, split);
    }
    if (!reasoning_.empty() && block_ == ReasoningBlock::kClosed) refuse_reasoning_that_is_off();

    const Conversation& used = with_split_reasoning_ ? *with_split_reasoning_ : conversation;
    rendering_ = renderer.render(used, index + 1, false);
    check_written(used);
    find_own_text(used);
  }

  // Whether the rendering has the generation prompt's assistant header before the answer.
  bool continues_prompt() const { return end_of_header().has_value(); }

  Exchange write(const AnswerMask& mask) const {
    const std::optional<size_t> header_end = end_of_header();
    if (!header_end) fail("the generation prompt differs from the header of an assistant's turn");
    Exchange exchange;
    const size_t begin = open_answer(*header_end, exchange.answer);
    mask_text_outside_generation_tags(begin, exchange);
    close_answer(begin, exchange);
    mask_parts(mask, exchange);
    return exchange;
  }

 private:
  std::string_view text() const { return rendering_.text.view(); }
  std::string_view part(size_t begin, size_t end) const { return begin < end ? text().substr(begin, end - begin) : ""; }
  const std::string& place() const { return renderer_.compiled().place(); }

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError("{}: can't tell where the answer of message {} is: {}; use another template, such as {}", place(),
                     index_ + 1, cause, spell("chat-template", "chatml"));
  }

  [[noreturn]] void refuse_reasoning_that_is_off() const {
    const std::string name = format_.reasoning_switch.empty() ? "enable_thinking" : format_.reasoning_switch;
    throw InputError(
        "{}: message {} has reasoning, but the chat template's prompt turns reasoning off, so the model could never "
        "write it; turn it on with {}, or use {}",
        place(), index_ + 1, spell("chat-template-kwargs", fmt::format(R"('{{"{}": true}}')", name)),
        spell("chat-template", "chatml"));
  }

  void check_written(const Conversation& conversation) {
    const auto has = [&](ChatPart::Kind kind) { return writes_in_full(conversation, rendering_.text, index_, kind); };
    const auto refuse = [&](std::string_view what, std::string_view column = "") {
      refuse_lost_part(place(), fmt::format("{} of message {}", what, index_ + 1), column);
    };
    if (has_calls_ && !has(ChatPart::Kind::kToolCall)) refuse("a tool call");
    if (!has(ChatPart::Kind::kContent)) refuse(has_calls_ ? "the text beside the tool calls" : "some or all");
    writes_reasoning_ = !reasoning_.empty() && has(ChatPart::Kind::kReasoning);
    // Text of mixed origin counts as every part, so a template that has markers must also have closed a new block.
    const size_t shared = std::ranges::mismatch(text(), prompt_.view()).in1 - text().begin();
    if (format_.reasoning && text().find(format_.reasoning->close, shared) == kNowhere) writes_reasoning_ = false;
    if (!reasoning_.empty() && !writes_reasoning_ && !format_.reasoning) refuse("the reasoning", kReasoningKey);
  }

  // Locates the message's own text in the rendering. Headers and stop tokens are searched for only outside it, so that
  // a message can't imitate them.
  void find_own_text(const Conversation& conversation) {
    const std::vector<jinja::Run>& runs = rendering_.text.runs();
    const auto is_own = [&](const jinja::Run& run) { return conversation.is_from(run, index_); };
    auto first = std::ranges::find_if(runs, is_own);
    if (first == runs.end() && !runs.empty() && runs.back().origin == jinja::kMixedOrigin) first = runs.end() - 1;
    if (first == runs.end()) fail("the template drops or rewrites it");
    auto last = runs.end() - 1;
    while (!is_own(*last) && last->origin != jinja::kMixedOrigin) --last;
    own_runs_ = {first, last + 1};
    header_begin_ = first == runs.begin() ? 0 : std::prev(first)->end;
    own_ = {first->begin, last->end};
    closing_end_ = last + 1 == runs.end() ? text().size() : (last + 1)->begin;
  }

  // Returns where the generation prompt ends in the rendering, or nothing if they don't match. The two may differ
  // before the last input (Mistral moves the system prompt), and in the reasoning block that the prompt opens or
  // closes.
  std::optional<size_t> end_of_header() const {
    if (text().starts_with(prompt_.view()) && prompt_.size() <= own_.end) return prompt_.size();
    std::string_view header = text_after_inputs(prompt_);
    const std::string_view written = part(header_begin_, own_.begin);
    if (written.starts_with(header)) return header_begin_ + header.size();
    if (block_ != ReasoningBlock::kAbsent)
      header = header.substr(0, std::min(header.find(format_.reasoning->open), header.find(format_.reasoning->close)));
    if (header.starts_with(written)) return own_.begin;
    header = jinja::without_trailing_space(header);
    if (!written.starts_with(header)) return std::nullopt;
    return header_begin_ + jinja::skip_space(written, header.size());
  }

  // Returns where the answer starts in the rendering. If the answer needs a reasoning block that the template doesn't
  // write, that block is put in `answer`.
  size_t open_answer(size_t begin, std::string& answer) const {
    if (!format_.reasoning) return begin;
    const auto [open, close, separator] = *format_.reasoning;
    const std::string_view lead = part(begin, own_.begin);
    const size_t opening = lead.find(open);
    if (writes_reasoning_) return block_ == ReasoningBlock::kOpen && opening != kNowhere ? own_.begin : begin;

    const size_t closing = lead.find(close);  // Any block here is empty, since the template wrote no reasoning.
    const size_t body = closing == kNowhere ? begin : begin + jinja::skip_space(lead, closing + close.size());
    if (block_ == ReasoningBlock::kClosed) return body;
    if (reasoning_.empty() && closing != kNowhere)
      return block_ == ReasoningBlock::kOpen && opening != kNowhere ? begin + closing : begin;
    if (reasoning_.empty() && !inline_ && block_ == ReasoningBlock::kAbsent) return begin;

    std::string inside = inline_ ? std::string(inline_->reasoning) : fmt::format("\n{}\n", reasoning_);
    const bool prompt_ends_line = block_ == ReasoningBlock::kOpen && prompt_.view().ends_with('\n');
    if (prompt_ends_line && inside.starts_with('\n')) inside.erase(0, 1);
    answer = fmt::format("{}{}{}{}", block_ == ReasoningBlock::kOpen ? "" : open, inside, close,
                         inline_ ? inline_->separator : separator);
    return body;
  }

  // Appends the answer's text from `begin` through its stop token, supplying that token if the template left it out.
  void close_answer(size_t begin, Exchange& exchange) const {
    const std::string_view closing = part(own_.end, closing_end_);
    size_t stop_begin = kNowhere;
    size_t end = own_.end + jinja::without_trailing_space(closing).size();
    for (const StopToken& stop : format_.stops) {
      if (const size_t found = closing.find(stop.text); found < stop_begin) {
        stop_begin = found;
        end = own_.end + found + stop.text.size();
      }
    }
    exchange.answer += part(begin, end);
    if (stop_begin != kNowhere) {
      exchange.rest = text().substr(end);
    } else if (const auto& stop = has_calls_ && format_.end_of_calls ? format_.end_of_calls : format_.end_of_answer) {
      // The template writes this stop token only when the chat goes on.
      exchange.answer += stop->text;
    } else {
      exchange.needs_eos = true;
    }
  }

  // A template with {% generation %} tags may put part of an answer, such as its reasoning, outside them. That part is
  // not trained on.
  void mask_text_outside_generation_tags(size_t begin, Exchange& exchange) const {
    const auto& blocks = rendering_.generated;
    if (rendering_.generated_elsewhere || blocks.empty() || blocks.back().second <= own_.begin) return;
    for (const jinja::Run& run : own_runs_) {
      const auto overlaps = [&](const auto& block) { return block.first < run.end && run.begin < block.second; };
      if (run.begin < begin || std::ranges::any_of(blocks, overlaps)) continue;
      const size_t offset = exchange.answer.size() + run.begin - begin;
      exchange.untrained.push_back({offset, offset + run.end - run.begin});
    }
  }

  void mask_parts(const AnswerMask& mask, Exchange& exchange) const {
    size_t position = 0;
    for (const auto& [whole, trained] : mask.parts) {
      const std::string_view words = without_outer_space(whole);  // The template may trim the content.
      const size_t found = exchange.answer.find(words, position);
      if (found == kNowhere) fail("the template rewrites its text, of which only a part is to be trained");
      const std::string_view space_before = std::string_view(whole).substr(0, jinja::skip_space(whole));
      const bool has_space = std::string_view(exchange.answer).substr(0, found).ends_with(space_before);
      position = found + words.size();
      if (!trained) exchange.untrained.push_back({found - (has_space ? space_before.size() : 0), position});
    }
  }

  const Renderer& renderer_;
  const TurnFormat& format_;
  size_t index_;
  bool has_calls_;
  const jinja::Text& prompt_;
  ReasoningBlock block_;
  std::string_view reasoning_;
  std::optional<InlineReasoning> inline_;
  std::optional<Conversation> with_split_reasoning_;

  jinja::Rendering rendering_;  // The chat that ends in the answer.
  bool writes_reasoning_ = false;
  std::span<const jinja::Run> own_runs_;
  size_t header_begin_ = 0;  // Where the previous input's text ends in the rendering.
  Span own_;                 // From the first byte to the last that came from this message.
  size_t closing_end_ = 0;   // Where the next input's text starts, or the end of the rendering.
};

Exchange write_answer(const Renderer& renderer, const TurnFormat& format, const Chat& chat,
                      const Conversation& conversation, size_t index, const jinja::Text& prompt,
                      const AnswerMask& mask) {
  const Json& message = chat.messages[index];
  const AnswerWriter writer(renderer, format, conversation, message, index, prompt);
  if (index < 2 || !has_role(chat.messages[index - 1], "user") || writer.continues_prompt()) return writer.write(mask);
  // DeepSeek-V3's templates omit the assistant header of every tool-call turn but the first. So the turn is rendered
  // again as the first of a shorter chat, and that is used if its generation prompt is the same.
  const Conversation alone(Chat{Json::array({chat.messages[index - 1], message}), chat.tools, chat.arguments});
  const jinja::Text first_prompt = renderer.render(alone, 1, true).text;
  const AnswerWriter as_first(renderer, format, alone, message, 1, first_prompt);
  const bool same_generation_prompt = text_after_inputs(first_prompt) == text_after_inputs(prompt);
  return (same_generation_prompt && as_first.continues_prompt() ? as_first : writer).write(mask);
}

}  // namespace

TrainingText find_answers(const Renderer& renderer, const TurnFormat& format, const Chat& chat,
                          const std::vector<AnswerMask>& masks) {
  const Conversation conversation(chat);
  Coverage coverage(chat, conversation, renderer.compiled().place());
  TrainingText found;
  size_t end = 0;  // The number of messages up to and including the last trained answer.
  auto mask = masks.begin();
  for (size_t index = 0; index < chat.messages.size(); ++index) {
    const Json& message = chat.messages[index];
    if (!has_role(message, "assistant")) continue;
    const AnswerMask& own = *mask++;
    if (!own.trained || index == 0) continue;  // An opening greeting answers no prompt, so it is only context.
    jinja::Text prompt = renderer.render(conversation, index, true).text;
    found.exchanges.push_back(write_answer(renderer, format, chat, conversation, index, prompt, own));
    coverage.add(prompt);
    coverage.add_message(index);
    found.exchanges.back().prompt = std::move(prompt).release();
    end = index + 1;
  }
  if (end > 0) coverage.require(0, end);
  if (end == chat.messages.size()) return found;

  jinja::Text whole = renderer.render(conversation, chat.messages.size(), false).text;
  if (found.exchanges.empty()) {
    coverage.add(whole);
    coverage.require(0, chat.messages.size());
  } else if (Exchange& last = found.exchanges.back();
             !last.needs_eos && whole.view().starts_with(last.prompt + last.answer)) {
    last.rest = whole.view().substr(last.prompt.size() + last.answer.size());
    return found;
  }
  found.whole = std::move(whole).release();
  return found;
}

}  // namespace graft::text
