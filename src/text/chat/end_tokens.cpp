#include "text/chat/end_tokens.h"

#include <algorithm>
#include <span>

#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

using Ids = std::vector<int32_t>;

// Returns the text between the last `from` and the next `to`. An empty `to` means the end of the text.
std::string_view between(std::string_view text, std::string_view from, std::string_view to = {}) {
  const size_t found = text.rfind(from);
  if (found == std::string_view::npos) return {};
  text.remove_prefix(found + from.size());
  return to.empty() ? text : text.substr(0, text.find(to));
}

// Generation stops at the first end token, so a token that also occurs inside an answer (after its reasoning, or
// between two tool calls) is never chosen.
class EndTokenFinder {
 public:
  EndTokenFinder(const SampleRenderer& samples, const Tokenizer& tokenizer, Ids model_stops)
      : samples_(samples), tokenizer_(tokenizer), model_stops_(std::move(model_stops)) {
    const std::string reasoned = samples.render({with_thought(sample_turn("assistant", kSampleAnswer))});
    const std::string calls = samples.render({sample_calls(2)});
    Ids inside = added_tokens_in(between(reasoned, kSampleThought, kSampleAnswer));
    if (const size_t first = calls.find(kSampleArgument); first != std::string::npos) {
      const std::string between_calls = calls.substr(first, calls.rfind(kSampleArgument) - first);
      std::ranges::copy(added_tokens_in(between_calls), std::back_inserter(inside));
    }
    std::erase_if(inside, [&](int32_t id) { return is_model_stop(id); });
    inside_answers_ = std::move(inside);
  }

  std::optional<int32_t> end_of_answer() const {
    const std::string chat =
        samples_.render({sample_turn("assistant", kSampleAnswer), sample_turn("user", kSampleFollowUp),
                         sample_turn("assistant", kSampleLastAnswer)});
    const Ids after_earlier = added_tokens_in(between(chat, kSampleAnswer, kSampleFollowUp));
    const Ids after_last = added_tokens_in(between(chat, kSampleLastAnswer));
    // Prefer a token that follows both answers. One that follows only the last may end the whole chat, as Phi-3's EOS
    // does.
    const std::span after_both(after_last.begin(), std::ranges::mismatch(after_last, after_earlier).in1);
    const auto is_stop = [&](int32_t id) { return is_model_stop(id); };
    const auto is_special = [&](int32_t id) { return tokenizer_.is_special(id); };
    if (const auto stop = first_that(after_both, is_stop)) return stop;
    if (const auto special = first_that(after_both, is_special)) return special;
    if (!after_both.empty()) return after_both.back();  // A token that a user added is not marked special.
    if (const auto special = first_that(after_last, is_special)) return special;

    // No special token follows the last answer. One that follows an earlier answer ends it, unless it opens the next
    // turn.
    const std::optional<int32_t> next = first_that(after_earlier, is_special);
    const Ids openings = added_tokens_in(std::string_view(chat).substr(0, chat.find(kSampleQuestion)));
    const bool opens_turns = next && !openings.empty() && (*next == openings.front() || *next == openings.back());
    return opens_turns && !is_model_stop(*next) ? std::nullopt : next;
  }

  std::optional<int32_t> end_of_calls(std::optional<int32_t> of_answer) const {
    const Ids after_calls = added_tokens_in(between(samples_.render({sample_calls(1)}), kSampleArgument));
    if (first_that(after_calls, [&](int32_t id) { return id == of_answer || is_model_stop(id); })) return std::nullopt;
    if (!after_calls.empty() && tokenizer_.is_special(after_calls.back())) return after_calls.back();
    // GLM has no token that ends the calls: it stops at the one that opens the tool's result.
    const std::string answered = samples_.render({sample_calls(1), sample_result()}, true);
    return first_that(added_tokens_in(between(answered, kSampleArgument, kSampleResult)),
                      [&](int32_t id) { return is_model_stop(id); });
  }

 private:
  template <class Predicate>
  static std::optional<int32_t> first_that(std::span<const int32_t> ids, Predicate holds) {
    const auto found = std::ranges::find_if(ids, holds);
    return found == ids.end() ? std::nullopt : std::optional(*found);
  }

  bool is_model_stop(int32_t id) const { return std::ranges::count(model_stops_, id) > 0; }

  // Returns the added tokens in `text`, except white space, the unknown token, and those that occur inside answers.
  Ids added_tokens_in(std::string_view text) const {
    Ids ids = tokenizer_.encode(text, Tokenizer::Specials::kNone).ids;
    std::erase_if(ids, [&](int32_t id) {
      if (!tokenizer_.is_added(id) || std::ranges::count(inside_answers_, id) > 0) return true;
      const std::string token = tokenizer_.decode({id});
      return jinja::is_blank(token) || !mentions(text, token);
    });
    return ids;
  }

  const SampleRenderer& samples_;
  const Tokenizer& tokenizer_;
  Ids model_stops_;
  Ids inside_answers_;
};

}  // namespace

EndTokens find_end_tokens(const SampleRenderer& samples, const Tokenizer& tokenizer,
                          const std::vector<int32_t>& model_stops) {
  const EndTokenFinder finder(samples, tokenizer, model_stops);
  const std::optional<int32_t> of_answer = finder.end_of_answer();
  return {of_answer, finder.end_of_calls(of_answer)};
}

}  // namespace graft::text
