#include "text/tokenizer/files/added_words.h"

#include <fmt/format.h>

#include <algorithm>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace graft::text {
namespace {

// Flattens nested Sequences into a list of steps. `list` is the key under which a Sequence holds them.
std::vector<Node> flat_steps(const Node& node, std::string_view list) {
  if (node.is_null()) return {};
  if (node["type"].string() != "Sequence") return {node};
  std::vector<Node> steps;
  for (const Node& item : node[list].items()) std::ranges::move(flat_steps(item, list), std::back_inserter(steps));
  return steps;
}

Json editable(const Node& step) { return Json::parse(step.dump_with({})); }

Json sequence_of(std::string_view list, const std::vector<Json>& steps) {
  if (steps.size() < 2) return steps.empty() ? Json() : steps.front();
  return {{"type", "Sequence"}, {list, steps}};
}

Json regex_replacement(const std::string& regex, std::string_view content) {
  return {{"type", "Replace"}, {"pattern", {{"Regex", regex}}}, {"content", content}};
}

std::string regex_for(std::string_view text) {
  std::string regex;
  for (const char letter : text) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(letter) != std::string_view::npos) regex += '\\';
    regex += letter;
  }
  return regex;
}

// Returns normaliser steps that remove `prefix` from the start of a text if one of `openings` follows it. Thousands of
// words need several steps, because the size of a regular expression is limited.
std::vector<Json> prefix_removals(std::string_view prefix, const std::vector<std::string>& openings) {
  constexpr size_t kLongestRegex = 8000;
  std::vector<Json> steps;
  std::string choices;
  for (const std::string& opening : openings) {
    choices += (choices.empty() ? "" : "|") + regex_for(opening);
    if (choices.size() < kLongestRegex && &opening != &openings.back()) continue;
    steps.push_back(regex_replacement(fmt::format(R"(\A{}(?={}))", regex_for(prefix), choices), ""));
    choices.clear();
  }
  return steps;
}

std::string byte_level_spelling(std::string_view text) {
  std::string spelling;
  for (const char byte : text) spelling += to_utf8(kCodeOfByte[static_cast<uint8_t>(byte)]);
  return spelling;
}

}  // namespace

std::optional<PrefixSteps> prefix_steps_for(const Node& root, const std::vector<std::string>& words) {
  if (words.empty()) return std::nullopt;
  std::vector<Json> normalizers;
  bool has_prefix = false;
  for (const Node& step : flat_steps(root["normalizer"], "normalizers")) {
    normalizers.push_back(editable(step));
    if (step["type"].string() != "Prepend") continue;
    has_prefix = true;
    std::ranges::move(prefix_removals(step["prepend"].string(), words), std::back_inserter(normalizers));
  }

  const std::vector<Node> splitting = flat_steps(root["pre_tokenizer"], "pretokenizers");
  std::vector<Json> pre_tokenizers;
  std::ranges::transform(splitting, std::back_inserter(pre_tokenizers), editable);
  // Only the first pre-tokenizer step sees whole spans of text, so only its prefix is moved. Such a step adds no prefix
  // to a span that already starts with a space.
  const std::string_view first = splitting.empty() ? "" : splitting[0]["type"].string();
  std::string moved_prefix;
  if (first == "Metaspace" && read_prepend_scheme(splitting[0]) == PrependScheme::kAlways) {
    moved_prefix = read_character(splitting[0]["replacement"]);
    pre_tokenizers[0]["prepend_scheme"] = "never";
    pre_tokenizers[0].erase("add_prefix_space");
  } else if (first == "ByteLevel" && splitting[0]["add_prefix_space"].flag(true)) {
    moved_prefix = " ";
    pre_tokenizers[0]["add_prefix_space"] = false;
  }
  if (!moved_prefix.empty()) {
    std::vector<std::string> openings = {" ", moved_prefix};
    openings.insert(openings.end(), words.begin(), words.end());
    normalizers.push_back({{"type", "Prepend"}, {"prepend", moved_prefix}});
    std::ranges::move(prefix_removals(moved_prefix, openings), std::back_inserter(normalizers));
  }
  if (!has_prefix && moved_prefix.empty()) return std::nullopt;
  return PrefixSteps{sequence_of("normalizers", normalizers), sequence_of("pretokenizers", pre_tokenizers),
                     /*was_in_pre_tokenizer=*/!moved_prefix.empty()};
}

bool is_word_prefix_step(const Node& step) {
  return step["type"].string() == "Replace" && step["content"].string().empty() &&
         step["pattern"]["Regex"].string("").starts_with(fmt::format(R"(\A{}(?=)", kSpaceMark));
}

std::optional<Json> decoder_for(const Node& root, std::vector<std::string> words) {
  // ByteLevel leaves a word unchanged if it has a character outside the byte-level alphabet, so that word needs no
  // step.
  std::erase_if(words, [](const std::string& word) { return spelled_bytes(word).value_or(word) == word; });
  // Each step makes its word longer. With the longest words first, no step can match an earlier step's output.
  std::ranges::stable_sort(words, std::greater(), &std::string::size);
  std::vector<Json> steps;
  bool is_byte_level = false;
  for (const Node& step : flat_steps(root["decoder"], "decoders")) {
    if (step["type"].string() == "ByteLevel") {
      is_byte_level = true;
      for (const std::string& word : words) {
        steps.push_back(regex_replacement(fmt::format(R"(\A{}\z)", regex_for(word)), byte_level_spelling(word)));
      }
    }
    steps.push_back(editable(step));
  }
  if (!is_byte_level || words.empty()) return std::nullopt;
  return sequence_of("decoders", steps);
}

}  // namespace graft::text
