#include "data/shapes/metadata.h"

#include <cctype>
#include <functional>
#include <utility>

namespace graft::data {
namespace {

// A source or a category that is longer than this is a document.
constexpr size_t kMostWordsInMetadata = 12;

// Each list has a space before and after every word.
constexpr std::string_view kMetadataWords =
    // Ids.
    " id ids idx index qid uid uuid guid key hash md5 sha sha1 sha256 checksum no num number row unnamed line "
    // Sources.
    "source sources src origin dataset subset split url uri link path file filename dump domain site repo license "
    "licence author annotator creator contributor model generator version lang language locale provenance "
    // Scores.
    "score scores rating ratings rank reward quality confidence difficulty helpfulness correctness coherence "
    "complexity verbosity toxicity perplexity ppl similarity votes upvotes downvotes likes views stars verified "
    // Dates and counts.
    "date time timestamp created updated modified year count length len tokens size seed "
    // Categories.
    "category categories subcategory topic tag tags type task level ";

// The words that Alpaca's format and the usual chat formats put around a row's text.
constexpr std::string_view kPromptFormatWords =
    " below is an instruction that describes a task paired with input provides further context write response "
    "appropriately completes the request output question answer q prompt completion human user assistant gpt bot "
    "model system inst sys s im start end of turn text header id eot begin endoftext eos bos ";

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

bool is_word_byte(char byte) { return !is_ascii(byte) || std::isalnum(byte) != 0; }

// Returns the words in lower case. With `splits_camel_case`, "promptId" is two words.
std::vector<std::string> words_of(std::string_view text, bool splits_camel_case = false) {
  std::vector<std::string> words;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_word_byte(text[at])) continue;
    const bool starts_camel_word = at > 0 && lower(text[at]) != text[at] && text[at - 1] >= 'a' && text[at - 1] <= 'z';
    if (at == 0 || !is_word_byte(text[at - 1]) || (splits_camel_case && starts_camel_word)) words.emplace_back();
    words.back() += lower(text[at]);
  }
  return words;
}

bool is_listed(std::string_view list, const std::string& word) {
  return list.find(" " + word + " ") != std::string_view::npos;
}

bool is_short(const Json& value) {
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), is_short);
  if (!value.is_string()) return true;
  const auto& text = value.get_ref<const std::string&>();
  // Scripts without spaces are measured in bytes: this is about 40 Chinese characters. A URL may be any length.
  constexpr size_t kMostNonAsciiBytes = 120;
  return std::cmp_less(std::ranges::count(text, ' '), kMostWordsInMetadata) &&
         std::cmp_less_equal(std::ranges::count_if(text, std::not_fn(is_ascii)), kMostNonAsciiBytes);
}

// Finds `part` as whole words, so that "7" is not found in "17".
size_t find_words(std::string_view text, std::string_view part) {
  const auto joins = [](char left, char right) {
    return is_ascii(left) && is_ascii(right) && is_word_byte(left) && is_word_byte(right);
  };
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    const size_t end = at + part.size();
    if ((at == 0 || !joins(text[at - 1], part.front())) && (end == text.size() || !joins(part.back(), text[end])))
      return at;
  }
  return std::string_view::npos;
}

bool text_only_repeats(std::string_view value, const std::vector<std::string_view>& texts) {
  value = trimmed(value);
  const auto quotes = [&](std::string_view text) { return find_words(text, value) != std::string_view::npos; };
  if (value.empty() || std::ranges::any_of(texts, quotes)) return true;

  std::vector<std::string_view> longest_first = texts;  // A short answer may also occur within the prompt.
  std::ranges::sort(longest_first, std::greater(), &std::string_view::size);
  std::string rest(value);
  for (const std::string_view text : longest_first) {
    const std::string_view part = trimmed(text);
    const size_t at = part.empty() ? std::string_view::npos : find_words(rest, part);
    if (at != std::string_view::npos) rest.replace(at, part.size(), " ");
  }
  return rest != value && std::ranges::all_of(words_of(rest), [](const std::string& word) {
           return is_listed(kPromptFormatWords, word);
         });
}

}  // namespace

bool is_metadata(const Field& field) {
  std::vector<std::string> words = words_of(field.first, /*splits_camel_case=*/true);
  // pandas names an index "Unnamed: 0" or "__index_level_0__", and a date is often "created_at".
  while (!words.empty() && (words.back() == "at" || words.back() == "name" ||
                            words.back().find_first_not_of("0123456789") == std::string::npos)) {
    words.pop_back();
  }
  if (words.empty()) return false;
  if (is_one_of(words.back(), {"meta", "metadata", "info"})) return words.back() != "info" || field.second.is_object();
  // A task may be a category, such as "summarisation", or an instruction. A line or a key may be text too.
  if (is_one_of(words.back(), {"task", "line", "row", "key"}) && field.second.is_string() &&
      trimmed(text_of(field)).find(' ') != std::string_view::npos) {
    return false;
  }
  const bool is_count_or_flag = words.size() > 1 && is_one_of(words.front(), {"n", "num", "is", "has", "score"});
  // The last word says what a column is: "question_id" is an id, but "source_text" is a text.
  return (is_count_or_flag || is_listed(kMetadataWords, words.back())) && is_short(field.second);
}

bool only_repeats(const Json& value, const std::vector<std::string_view>& texts) {
  if (value.is_null()) return true;
  if (value.is_binary()) return false;
  if (value.is_string()) return text_only_repeats(value.get_ref<const std::string&>(), texts);
  if (!value.is_structured()) return text_only_repeats(value.dump(), texts);
  for (auto item = value.begin(); item != value.end(); ++item) {
    const bool is_speaker = value.is_object() && is_one_of(item.key(), {"role", "from"});
    if (!is_speaker && !only_repeats(*item, texts)) return false;
  }
  return true;
}

void add_texts(const Json& value, std::vector<std::string_view>& texts) {
  if (value.is_string()) texts.emplace_back(value.get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (const Json& item : value) add_texts(item, texts);
}

}  // namespace graft::data
