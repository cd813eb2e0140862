#include "data/exchange_tokens.h"

#include "base/error.h"

namespace graft::data {
namespace {

using Specials = text::Tokenizer::Specials;

bool was_added(const text::Span& span) { return span.begin == span.end; }

// Returns the tokens that `text` has after `context`, with spans counted from the start of `text`. Returns nothing if a
// token would span the boundary between the two.
std::optional<text::Encoding> encode_after(const text::Tokenizer& tokenizer, std::string_view context,
                                           std::string_view text) {
  text::Encoding encoding = tokenizer.encode(std::string(context).append(text), Specials::kNone);
  auto& [ids, spans] = encoding;
  const auto first = std::ranges::find_if(spans, [&](const text::Span& span) { return span.end > context.size(); });
  if (first != spans.end() && first->begin < context.size()) return std::nullopt;
  ids.erase(ids.begin(), ids.begin() + (first - spans.begin()));
  spans.erase(spans.begin(), first);
  for (text::Span& span : spans) span = {span.begin - context.size(), span.end - context.size()};
  return encoding;
}

// Encoding an answer alone would not do, as many tokenizers put a space before a text. It is encoded after the
// prompt's last few tokens, which gives the usual tokens of the whole. Where one of those would straddle the boundary,
// as " white" does after "Colour: ", it is encoded after a character that merges with nothing.
text::Encoding encode_continuation(const text::Tokenizer& tokenizer, std::string_view prompt,
                                   const text::Encoding& prompt_tokens, std::string_view text) {
  constexpr size_t kContextTokens = 4;
  size_t first = prompt_tokens.ids.size();
  while (first > 0 && prompt_tokens.ids.size() - first < kContextTokens) {
    --first;
    if (tokenizer.is_added(prompt_tokens.ids[first])) break;
  }
  size_t begin = first < prompt_tokens.ids.size() ? prompt_tokens.spans[first].begin : 0;
  while (begin > 0 && begin < prompt.size() && (prompt[begin] & 0xC0) == 0x80)
    --begin;  // A token may split a character.
  for (const std::string_view context : {prompt.substr(begin), std::string_view("\n"), std::string_view("0")}) {
    if (auto encoding = encode_after(tokenizer, context, text)) return *std::move(encoding);
  }
  return tokenizer.encode(text, Specials::kNone);
}

}  // namespace

text::Encoding encode_raw(const text::Tokenizer& tokenizer, std::string_view raw) {
  text::Encoding encoding = tokenizer.encode(raw, Specials::kAutomatic);
  auto& [ids, spans] = encoding;
  const auto& bos = tokenizer.special_tokens().bos;
  const auto is_bos = [&](size_t at) { return bos && tokenizer.find(*bos) == ids[at]; };
  while (!ids.empty() && was_added(spans.back()) && !(ids.size() == 1 && is_bos(0))) {
    ids.pop_back();
    spans.pop_back();
  }
  if (ids.size() > 1 && was_added(spans[0]) && ids[0] == ids[1]) {  // The text spells out its own BOS.
    ids.erase(ids.begin());
    spans.erase(spans.begin());
  }
  return encoding;
}

void end_with_eos(Example& example, const text::Tokenizer& tokenizer) {
  const std::optional<int32_t> id = tokenizer.eos_id();
  if (!id) {
    throw InputError(
        "the tokenizer has no end token, so the model can't learn to stop; set eos_token in its "
        "tokenizer_config.json");
  }
  if (!example.labels.empty() && example.labels.back() == *id) return;
  example.ids.push_back(*id);
  example.labels.push_back(*id);
}

Example encode_exchange(const text::Tokenizer& tokenizer, const text::Encoding& prompt,
                        const text::Exchange& exchange) {
  const auto [ids, spans] = encode_continuation(tokenizer, exchange.prompt, prompt, exchange.answer + exchange.rest);
  Example example;
  example.ids.reserve(prompt.ids.size() + ids.size() + 1);
  example.ids = prompt.ids;
  example.ids.insert(example.ids.end(), ids.begin(), ids.end());
  example.labels.assign(example.ids.size(), kIgnored);
  for (size_t at = 0; at < ids.size() && spans[at].begin < exchange.answer.size(); ++at) {
    const auto covers = [&](const text::Span& span) {
      return span.begin <= spans[at].begin && spans[at].end <= span.end;
    };
    if (std::ranges::none_of(exchange.untrained, covers)) example.labels[prompt.ids.size() + at] = ids[at];
  }
  if (exchange.needs_eos) end_with_eos(example, tokenizer);
  if (!example.labels.empty()) example.labels.front() = kIgnored;
  return example;
}

const text::Encoding& PromptEncoder::encode(const text::Tokenizer& tokenizer, std::string_view prompt) {
  auto& [ids, spans] = encoding_;
  const auto shared = static_cast<size_t>(std::ranges::mismatch(text_, prompt).in1 - text_.begin());
  size_t kept = ids.size();
  while (kept > 0) {
    --kept;
    if (spans[kept].end < shared && tokenizer.is_special(ids[kept])) break;
  }
  const size_t offset = kept > 0 ? spans[kept].begin : 0;
  text::Encoding rest = tokenizer.encode(prompt.substr(offset), Specials::kNone);
  if (kept > 0 && !rest.ids.empty() && rest.ids.front() == ids[kept]) {
    ids.resize(kept);
    spans.resize(kept);
    ids.insert(ids.end(), rest.ids.begin(), rest.ids.end());
    for (const text::Span& span : rest.spans) spans.push_back({span.begin + offset, span.end + offset});
  } else {
    encoding_ = kept == 0 ? std::move(rest) : tokenizer.encode(prompt, Specials::kNone);
  }
  text_ = prompt;
  return encoding_;
}

}  // namespace graft::data
