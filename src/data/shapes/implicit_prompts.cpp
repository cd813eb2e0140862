#include "data/shapes/implicit_prompts.h"

#include <algorithm>
#include <cctype>

#include "data/names.h"

namespace graft::data {
namespace {

constexpr std::string_view kHuman = "\n\nHuman:";
constexpr std::string_view kAssistant = "\n\nAssistant:";

bool is_letter_or_digit(char byte) { return std::isalnum(static_cast<unsigned char>(byte)) != 0; }

bool can_cut(std::string_view text, size_t at) {
  const bool splits_character = at < text.size() && (text[at] & 0xC0) == 0x80;
  return !trimmed(text.substr(at)).empty() && !splits_character &&
         !(is_letter_or_digit(text[at - 1]) && is_letter_or_digit(text[at]));
}

}  // namespace

Json transcript_turns(std::string_view text) {
  Json turns = Json::array();
  const std::string whole = "\n\n" + std::string(trimmed(text));
  if (!whole.starts_with(kHuman) || whole.find(kAssistant) == std::string::npos) return turns;
  for (std::string_view rest = whole; !rest.empty();) {
    const bool is_human = rest.starts_with(kHuman);
    rest.remove_prefix((is_human ? kHuman : kAssistant).size());
    const size_t end = std::min({rest.find(kHuman), rest.find(kAssistant), rest.size()});
    turns.push_back({{"role", is_human ? "user" : "assistant"}, {"content", trimmed(rest.substr(0, end))}});
    rest.remove_prefix(end);
  }
  return turns;
}

size_t shared_prompt_length(std::string_view chosen, std::string_view rejected) {
  auto cut = static_cast<size_t>(std::ranges::mismatch(chosen, rejected).in1 - chosen.begin());
  if (const size_t turn = chosen.substr(0, cut).rfind(kAssistant); turn != std::string_view::npos)
    return turn + kAssistant.size();
  while (cut > 0 && !(can_cut(chosen, cut) && can_cut(rejected, cut))) --cut;
  return cut > 0 && chosen[cut - 1] == ' ' ? cut - 1 : cut;
}

}  // namespace graft::data
