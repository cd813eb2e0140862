#include "text/chat/turn_format.h"

#include <algorithm>

#include "base/error.h"
#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

using jinja::is_blank;

// The template's own text on either side of a message.
struct Surroundings {
  std::string_view before;
  std::string_view after;
};

Surroundings surroundings(const jinja::Text& text, size_t message, const std::string& place) {
  const auto& runs = text.runs();
  const auto run = std::ranges::find(runs, origin_of(message, false), &jinja::Run::origin);
  if (run == runs.end()) {
    throw InputError("{}: the template drops or rewrites the turns of a plain chat, so answers can't be located",
                     place);
  }
  const size_t begin = run == runs.begin() ? 0 : std::prev(run)->end;
  const size_t end = std::next(run) == runs.end() ? text.size() : std::next(run)->begin;
  return {text.view().substr(begin, run->begin - begin), text.view().substr(run->end, end - run->end)};
}

// The length of the start that two texts share. It never ends inside a marker, as "<|" of "<|user|>" and "<|end|>".
size_t shared_start(std::string_view left, std::string_view right) {
  const size_t size = std::ranges::mismatch(left, right).in1 - left.begin();
  if (size == left.size() || size == right.size()) return size;
  return left.substr(0, size).find_last_of(" \n>]:") + 1;
}

std::vector<std::string> special_tokens_in(std::string_view text, const Tokenizer& tokenizer) {
  std::vector<std::string> tokens;
  for (const int32_t id : tokenizer.encode(text, Tokenizer::Specials::kNone).ids) {
    if (!tokenizer.is_special(id)) continue;
    std::string token = tokenizer.decode({id});
    if (text.find(token) != std::string_view::npos) tokens.push_back(std::move(token));  // Not the unknown token.
  }
  return tokens;
}

// The last added token of `text` that is more than white space.
std::optional<int32_t> last_added_token_in(std::string_view text, const Tokenizer& tokenizer) {
  std::optional<int32_t> last;
  for (const int32_t id : tokenizer.encode(text, Tokenizer::Specials::kNone).ids) {
    const std::string token = tokenizer.decode({id});
    if (tokenizer.is_added(id) && !is_blank(token) && text.find(token) != std::string_view::npos) last = id;
  }
  return last;
}

// The three texts follow the user's words: in a prompt, in a chat that ends there, and in one that goes on.
void learn_opening(std::string_view prompted, std::string_view unprompted, std::string_view answered,
                   const std::string& place, TurnFormat& format) {
  const size_t shared = shared_start(prompted, answered);
  const std::string_view rest = answered.substr(shared);
  format.prefill = prompted.substr(shared);
  format.header_is_prompted = prompted != unprompted;
  format.header = format.header_is_prompted
                      ? prompted.substr(0, shared).substr(std::min(shared, shared_start(prompted, unprompted)))
                      : rest;
  if (!is_blank(format.header)) return;
  format.header.clear();
  if (!is_blank(rest) && !is_blank(format.prefill)) {
    throw InputError("{}: the generation prompt differs from the header of an assistant's turn; make them agree",
                     place);
  }
}

// `opening` comes before the first message; `between` and `last` follow an earlier answer and the last one.
void learn_closing(std::string_view opening, std::string_view between, std::string_view last,
                   const Tokenizer& tokenizer, TurnFormat& format) {
  const std::string_view shared = last.substr(0, shared_start(between, last));
  const std::vector<std::string> in_last = special_tokens_in(last, tokenizer);
  const std::vector<std::string> in_between = special_tokens_in(between, tokenizer);
  const std::optional<std::string>& eos = tokenizer.special_tokens().eos;
  format.closing = format.last_closing = jinja::without_trailing_space(shared);

  if (eos && !eos->empty() && shared.find(*eos) != std::string_view::npos) {
    format.closing = format.last_closing = *eos;
    format.end_token = tokenizer.find(*eos);
    return;
  }
  // A token that was added for this template is not marked special.
  if (const auto added = last_added_token_in(shared, tokenizer);
      added && special_tokens_in(shared, tokenizer).empty()) {
    format.closing = format.last_closing = tokenizer.decode({*added});
    format.end_token = added;
    return;
  }
  if (!in_between.empty()) {
    const std::string& token = in_between.front();
    // It may instead open the next turn, as it does the chat or the first message.
    const std::vector<std::string> in_opening = special_tokens_in(opening, tokenizer);
    const bool opens_turns = shared.find(token) == std::string_view::npos && !in_opening.empty() &&
                             (token == in_opening.front() || token == in_opening.back());
    if (!opens_turns) {
      format.closing = format.last_closing = token;
      format.end_token = tokenizer.find(token);
    }
  }
  if (!in_last.empty()) {
    format.last_closing = in_last.front();
    format.end_token = tokenizer.find(in_last.front());
  }
}

}  // namespace

std::string_view text_after_inputs(const jinja::Text& text) {
  return text.view().substr(text.runs().empty() ? 0 : text.runs().back().end);
}

TurnFormat learn_turn_format(const Renderer& renderer, const Conversation& sample, const Tokenizer& tokenizer) {
  const std::string& place = renderer.compiled().place();
  const jinja::Text chat = renderer.render(sample, 4, false).text;
  const jinja::Text prompted = renderer.render(sample, 1, true).text;
  const jinja::Text unprompted = renderer.render(sample, 1, false).text;
  const Surroundings answer = surroundings(chat, 1, place);
  TurnFormat format;
  learn_opening(text_after_inputs(prompted), text_after_inputs(unprompted), answer.before, place, format);
  learn_closing(surroundings(chat, 0, place).before, answer.after, surroundings(chat, 3, place).after, tokenizer,
                format);
  return format;
}

}  // namespace graft::text
