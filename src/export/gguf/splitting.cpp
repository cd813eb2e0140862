#include "export/gguf/splitting.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/spelling.h"
#include "text/tokenizer/files/added_words.h"

namespace graft::exporting::gguf {
namespace {

using text::Node;

constexpr std::string_view kSpaceMark = "\u2581";
constexpr std::string_view kDigit = R"(\p{N})";
constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

}  // namespace

std::vector<KnownSplitting> known_splittings() {
  constexpr std::string_view kContraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  constexpr std::string_view kLead = R"([^\r\n\p{L}\p{N}]?)";
  constexpr std::string_view kUpper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  constexpr std::string_view kLower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  constexpr std::string_view kDigits = R"(\p{N}{1,3})";
  constexpr std::string_view kSigns = R"( ?[^\s\p{L}\p{N}]+)";
  constexpr std::string_view kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words = [&](std::string_view number) {
    return fmt::format(R"({}|{}\p{{L}}+|{}|{}[\r\n]*|{})", kContraction, kLead, number, kSigns, kSpaces);
  };
  const std::string words_with_marks = fmt::format(
      R"({}|{}[\p{{L}}\p{{M}}]+|{}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{})", kContraction, kLead, kDigit, kSpaces);
  const auto cased_words = [&](std::string_view ending, std::string_view number) {
    return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}|{5}[\r\n/]*|{6})", kLead, kUpper, kLower, ending, number,
                       kSigns, kSpaces);
  };
  const std::vector<std::string> deepseek = {std::string(kDigits), "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
                                             R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^)"
                                             "\r\n"
                                             R"(\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[)"
                                             "\r\n]*|\\s*[\r\n"
                                             R"(]+|\s+(?!\S)|\s+)"};
  const std::string gpt_4o = cased_words(fmt::format("{}?", kContraction), kDigits);
  return {{{"gpt-2", "phi-2", "olmo"}, {std::string(kGpt2Words)}},
          {{"smollm", "starcoder", "refact"}, {std::string(kDigit), std::string(kGpt2Words)}},
          {{"qwen2", "deepseek-r1-qwen"}, {words(kDigit)}},
          {{"qwen35"}, {words_with_marks}},
          {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "pixtral"}, {words(kDigits)}, true},
          {{"dbrx", "smaug-bpe", "glm4", "chatglm-bpe"}, {words(kDigits)}},
          {{"deepseek-v3"}, deepseek},
          {{"tekken"}, {cased_words("", kDigit)}, true, true},
          {{"gpt-4o"}, {gpt_4o}, false, true}};
}

namespace {

[[noreturn]] void refuse(const Node& node, std::string_view what) {
  node.fail(fmt::format("llama.cpp has no equal of {}; export {}, for another server", what, spell("to", "merged")));
}

std::string_view type_of(const Node& step) { return step["type"].string(); }

std::vector<Node> steps_of(const Node& node, std::string_view list) {
  if (node.is_null()) return {};
  if (type_of(node) != "Sequence") return {node};
  std::vector<Node> steps;
  for (const Node& item : node[list].items()) std::ranges::move(steps_of(item, list), std::back_inserter(steps));
  return steps;
}

std::vector<std::string> patterns_of(const std::vector<Node>& steps) {
  std::vector<std::string> patterns;
  for (const Node& step : steps) {
    const std::string_view type = type_of(step);
    // The known patterns match every character, so removing what lies between their matches removes nothing.
    const std::string_view keeps_matches = step["invert"].flag(false) ? "Removed" : "Isolated";
    if (type == "ByteLevel") {
      if (step["add_prefix_space"].flag(true)) refuse(step, "ByteLevel with add_prefix_space");
      if (step["use_regex"].flag(true)) patterns.emplace_back(kGpt2Words);
    } else if (type == "Digits" && step["individual_digits"].flag(false)) {
      patterns.emplace_back(kDigit);
    } else if (type == "Split" && step["behavior"].string() == keeps_matches) {
      patterns.emplace_back(step["pattern"]["Regex"].string(""));
      if (patterns.back() == kDigit && keeps_matches == "Removed") refuse(step, "this Split");
    } else {
      refuse(step, fmt::format("this {}", type));
    }
  }
  return patterns;
}

Splitting recognise_byte_level(const Node& tokenizer, const std::vector<Node>& steps) {
  for (const Node& step : steps_of(tokenizer["normalizer"], "normalizers")) {
    if (type_of(step) != "NFC") refuse(step, type_of(step));  // Nearly all text is in NFC as it comes.
  }
  const std::vector<std::string> patterns = patterns_of(steps);
  const bool ignores_merges = tokenizer["model"]["ignore_merges"].flag(false);
  for (const KnownSplitting& known : known_splittings()) {
    // gpt-oss ignores merges, unlike llama.cpp's gpt-4o. Its merges come from tiktoken's ranks, so they reach every
    // token.
    const bool merges_agree = known.ignores_merges == ignores_merges || known.names[0] == "gpt-4o";
    if (known.patterns == patterns && merges_agree) return {true, known.names[0], known.only_for_ascii};
  }
  refuse(tokenizer["pre_tokenizer"], fmt::format("these patterns with ignore_merges = {}", ignores_merges));
}

// This ignores whether the text starts with a space mark, which prompts.cpp handles.
Splitting recognise_sentencepiece(const Node& tokenizer, const std::vector<Node>& steps) {
  const auto matches_space = [](const Node& step) { return step["pattern"]["String"].string("") == " "; };
  bool marks_spaces = false;
  for (const Node& step : steps_of(tokenizer["normalizer"], "normalizers")) {
    if (type_of(step) == "Replace" && matches_space(step) && step["content"].string() == kSpaceMark) {
      marks_spaces = true;
    } else if (!text::is_word_prefix_step(step) &&
               (type_of(step) != "Prepend" || step["prepend"].string() != kSpaceMark)) {
      refuse(step, fmt::format("this {}", type_of(step)));
    }
  }
  for (const Node& step : steps) {
    if (type_of(step) == "Metaspace" && step["replacement"].string() == kSpaceMark) {
      if (step["split"].flag(true)) refuse(step, "Metaspace with split");
      marks_spaces = true;
    } else if (type_of(step) != "Split" || !matches_space(step) || !marks_spaces) {  // Gemma's Split finds no spaces.
      refuse(step, fmt::format("this {}", type_of(step)));
    }
  }
  const Node model = tokenizer["model"];
  if (!marks_spaces) refuse(model, "a BPE that has neither ByteLevel nor SentencePiece's mark for spaces");
  if (!model["byte_fallback"].flag(false)) refuse(model, "byte_fallback = false");
  if (model["ignore_merges"].flag(false)) refuse(model, "ignore_merges without ByteLevel");
  return {};
}

}  // namespace

Splitting recognise_splitting(const Node& tokenizer) {
  const std::vector<Node> steps = steps_of(tokenizer["pre_tokenizer"], "pretokenizers");
  const bool byte_level = !steps.empty() && type_of(steps.back()) == "ByteLevel";
  return byte_level ? recognise_byte_level(tokenizer, steps) : recognise_sentencepiece(tokenizer, steps);
}

}  // namespace graft::exporting::gguf
