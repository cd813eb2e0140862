#include "text/chat/reply_syntax.h"

#include <algorithm>
#include <array>
#include <span>

#include "text/chat/sample_chats.h"

namespace graft::text {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";

// No template writes these by itself, and JSON escapes none of them. The keys aren't in alphabetical order.
constexpr std::array<const char*, 2> kNames = {"sample_one", "sample_two"};
constexpr std::array<const char*, 2> kKeys = {"zz_key", "aa_key"};
constexpr std::array<const char*, 2> kTexts = {"Sample first", "Sample second"};
constexpr std::array<const char*, 2> kIds = {"sampleid1", "sampleid2"};
constexpr int kNumber = 70707;

// The template writes calls in a way that isn't understood.
struct Unknown {};

// Reads a rendering from left to right.
class Cursor {
 public:
  explicit Cursor(const std::optional<std::string>& text) : text_(text ? *text : throw Unknown()) {}

  // Returns the text before `word`, and moves past that.
  std::string until(std::string_view word) {
    const size_t found = text_.find(word);
    if (found == std::string::npos) throw Unknown();
    std::string before = text_.substr(0, found);
    text_.erase(0, found + word.size());
    return with_holes(std::move(before));
  }
  std::string rest() const { return with_holes(text_); }

 private:
  static std::string with_holes(std::string text) {
    for (const auto& [words, hole] : {std::pair(kNames, kNameAgain), {kIds, kCallId}}) {
      for (const std::string_view word : words) {
        for (size_t at = text.find(word); at != std::string::npos; at = text.find(word))
          text.replace(at, word.size(), 1, hole);
      }
    }
    return text;
  }

  std::string text_;
};

std::string without_start(const std::string& text, std::string_view start) {
  return text.starts_with(start) ? text.substr(start.size()) : throw Unknown();
}

class SyntaxLearner {
 public:
  SyntaxLearner(const RenderAnswer& render, const std::optional<ReasoningMarkers>& known,
                const std::string& reasoning_switch)
      : render_(render), known_(known) {
    if (!reasoning_switch.empty()) arguments_ = {{reasoning_switch, true}};
  }

  ReplySyntax learn() {
    attempt([&] { learn_content(); });
    attempt([&] { learn_reasoning(); });
    attempt([&] { syntax_.calls.push_back(learn_calls()); });
    // Models that use OpenAI's Harmony format name the function after the channel, though their template does so
    // before.
    if (!syntax_.calls.empty() && syntax_.calls[0].opening == " to=functions.") {
      for (const char* to_arguments : {" <|constrain|>json<|message|>", " json<|message|>", " <|message|>"})
        syntax_.calls.push_back({.opening = "<|channel|>commentary to=functions.", .to_arguments = to_arguments});
      syntax_.calls.push_back(
          {.opening = " to=functions.", .to_arguments = "<|channel|>commentary <|constrain|>json<|message|>"});
    }
    return syntax_;
  }

 private:
  // What can't be learned is left out, and its text is then part of the content.
  template <class Learn>
  static void attempt(const Learn& learn) {
    try {
      learn();
    } catch (const Unknown&) {
      return;
    }
  }

  std::optional<std::string> answer(const Json& turn) const {
    Chat chat{Json::array({sample_turn("user", kSampleQuestion), turn}), nullptr, arguments_};
    for (const char* name : turn.contains("tool_calls") ? std::span(kNames) : std::span<const char* const>()) {
      const Json parameters = {{"type", "object"},
                               {"properties", {{kKeys[0], {{"type", "string"}, {"description", "A key."}}}}},
                               {"required", Json::array()}};
      chat.tools.push_back(
          {{"type", "function"},
           {"function", {{"name", name}, {"description", "A function."}, {"parameters", parameters}}}});
    }
    return render_(chat);
  }

  // Some templates write an empty reasoning block before every answer.
  std::optional<std::string> after_reasoning(const Json& turn) const {
    std::optional<std::string> text = answer(turn);
    if (const size_t close = text && known_ ? text->find(known_->close) : std::string::npos; close != std::string::npos)
      text->erase(0, std::min(text->find_first_not_of(kSpaces, close + known_->close.size()), text->size()));
    return text;
  }

  static Json calling(const std::vector<Json>& arguments, const char* content = "") {
    Json turn = sample_turn("assistant", content);
    for (size_t i = 0; i < arguments.size(); ++i)
      turn["tool_calls"].push_back({{"id", kIds.at(i)},
                                    {"type", "function"},
                                    {"function", {{"name", kNames.at(i)}, {"arguments", arguments[i]}}}});
    return turn;
  }
  static Json one_argument(const Json& value) { return {{kKeys[0], value}}; }

  // Returns a cursor that has passed the first call's name.
  Cursor after_name(const std::vector<Json>& arguments) const {
    Cursor cursor(after_reasoning(calling(arguments)));
    cursor.until(kNames[0]);
    return cursor;
  }
  // Returns what follows the key of a lone argument.
  std::string after_key(const Json& value) const {
    Cursor cursor = after_name({one_argument(value)});
    cursor.until(kKeys[0]);
    return cursor.rest();
  }

  void learn_content() {
    Cursor cursor(after_reasoning(sample_turn("assistant", kSampleAnswer)));
    syntax_.content_opens = {cursor.until(kSampleAnswer)};
    syntax_.content_close = cursor.rest();
  }

  void learn_reasoning() {
    syntax_.known_markers = known_;
    if (known_) {
      syntax_.reasoning_open = known_->open;
      syntax_.reasoning_close = known_->close;
    }
    Cursor cursor(answer(with_thought(sample_turn("assistant", kSampleAnswer))));
    std::string open = cursor.until(kSampleThought), close = cursor.until(kSampleAnswer);
    if (known_ && !mentions(open, known_->open)) open.insert(0, known_->open);  // The prompt has opened the block.
    if (close.ends_with(syntax_.content_opens[0])) close.resize(close.size() - syntax_.content_opens[0].size());
    if (SpacedMarker(open).core.empty() || SpacedMarker(close).core.empty()) throw Unknown();
    syntax_.reasoning_open = open;
    syntax_.reasoning_close = close;
  }

  CallSyntax learn_calls() {
    CallSyntax calls;
    const Json one = one_argument(kTexts[0]);
    calls.opening = Cursor(after_reasoning(calling({one}))).until(kNames[0]);
    attempt([&] {
      Cursor cursor(after_reasoning(calling({one}, kSampleAnswer)));
      const std::string open = cursor.until(kSampleAnswer);
      calls.after_content = cursor.until(kNames[0]);
      // Harmony writes the text beside a call as reasoning.
      if (open == syntax_.reasoning_open && !open.empty()) {
        calls.after_content.reset();
      } else if (open != syntax_.content_opens[0]) {
        syntax_.content_opens.push_back(open);
      }
    });
    const Cursor both = after_name({{{kKeys[0], kNumber}, {kKeys[1], kNumber}}});
    calls.style.sorts_keys = both.rest().find(kKeys[1]) < both.rest().find(kKeys[0]);
    if (!learn_object(calls)) learn_keys_and_values(calls);
    const bool can_be_found =
        !SpacedMarker(calls.opening).core.empty() || !SpacedMarker(syntax_.content_opens[0]).core.empty();
    if (calls.after_content && SpacedMarker(*calls.after_content).core.empty()) calls.after_content.reset();
    return can_be_found ? calls : throw Unknown();
  }

  // Returns false unless the arguments are one object, in JSON or with Gemma's quotes.
  bool learn_object(CallSyntax& calls) const {
    const Json one = one_argument(kTexts[0]);
    Cursor cursor = after_name({one});
    const std::string to_key = cursor.until(kKeys[0]), to_value = cursor.until(kTexts[0]), to_end = cursor.rest();
    const size_t open = to_key.rfind('{'), colon = to_value.find(':'), close = to_end.find('}');
    if (open == std::string::npos || colon == std::string::npos || close == std::string::npos) return false;
    const std::string quote(SpacedMarker(std::string_view(to_value).substr(colon + 1)).core);
    calls.style.has_bare_keys = colon == 0;
    calls.style.raw_quote = quote == "\"" ? "" : quote;
    calls.style.takes_python_words = mentions(after_key(nullptr), "None");
    calls.to_arguments = to_key.substr(0, open);
    calls.to_end = to_end.substr(close + 1);
    attempt([&] {
      Cursor two = after_name({one, one});
      two.until(kTexts[0]);
      two.until("}");
      calls.to_next_call = two.until(kNames[1]);
    });
    return true;
  }

  void learn_keys_and_values(CallSyntax& calls) const {
    const std::string number = std::to_string(kNumber);
    const Json one = one_argument(kNumber), none = Json::object();
    const size_t first = calls.style.sorts_keys ? 1 : 0;
    Cursor numbers = after_name({{{kKeys[0], kNumber}, {kKeys[1], kNumber}}});
    calls.to_arguments = numbers.until(kKeys.at(first));
    calls.to_value = numbers.until(number);
    calls.to_next_key = numbers.until(kKeys.at(1 - first));
    numbers.until(number);
    calls.to_end = numbers.rest();
    calls.empty_to_end = after_name({none}).rest();
    attempt([&] {
      Cursor two = after_name({one, one});
      two.until(number);
      calls.empty_to_next_call = after_name({none, none}).until(kNames[1]);
      calls.to_next_call = two.until(kNames[1]);
    });

    Cursor text(after_key(kTexts[0]));
    calls.to_string = text.until(kTexts[0]);
    calls.arguments = text.rest() == calls.to_end ? CallSyntax::Arguments::kRaw : CallSyntax::Arguments::kQuoted;
    if (calls.arguments == CallSyntax::Arguments::kQuoted) {
      calls.quote = without_start(std::exchange(calls.to_string, calls.to_value), calls.to_value);
      calls.escapes = mentions(after_key("\\"), "\\\\");
    }
    if (mentions(after_key(true), "True")) std::tie(calls.true_word, calls.false_word) = std::pair("True", "False");
    if (mentions(after_key(nullptr), "None")) calls.null_word = "None";
    calls.style.takes_python_words = calls.true_word == "True" || calls.null_word == "None";
    if (SpacedMarker(calls.to_value).core.empty() || SpacedMarker(calls.to_end).core.empty()) throw Unknown();
  }

  const RenderAnswer& render_;
  std::optional<ReasoningMarkers> known_;
  Json arguments_;
  ReplySyntax syntax_;
};

}  // namespace

SpacedMarker::SpacedMarker(std::string_view marker) : before(marker.substr(0, marker.find_first_not_of(kSpaces))) {
  marker.remove_prefix(before.size());
  core = marker.substr(0, marker.find_last_not_of(kSpaces) + 1);
  after = marker.substr(core.size());
}

std::string ReplySyntax::all_markers() const {
  std::string all = reasoning_open + "\n" + reasoning_close + "\n" + content_close;
  for (const std::string& open : content_opens) all += "\n" + open;
  for (const CallSyntax& each : calls) {
    for (const std::string& text :
         {each.opening, each.after_content.value_or(""), each.to_arguments, each.to_next_call.value_or(""), each.to_end,
          each.to_string, each.to_value, each.to_next_key, each.quote, each.style.raw_quote})
      all += "\n" + text;
  }
  return all;
}

ReplySyntax learn_reply_syntax(const RenderAnswer& render, const std::optional<ReasoningMarkers>& known,
                               const std::string& reasoning_switch) {
  return SyntaxLearner(render, known, reasoning_switch).learn();
}

}  // namespace graft::text
