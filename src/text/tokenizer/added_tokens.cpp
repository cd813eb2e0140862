#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <span>
#include <utility>

#include "text/tokenizer/unicode.h"

namespace graft::text {

int32_t AddedVocabulary::add(AddedToken token, const TokenTable& vocabulary) {
  if (token.content.empty()) return kNoToken;
  const AddedToken* known = find(token.content);
  int32_t id = known != nullptr ? known->id : vocabulary.find(token.content);
  if (id == kNoToken) id = std::max(vocabulary.count(), end_id());
  token.id = id;
  token.special = token.special || (known != nullptr && known->special);
  ids_[token.content] = id;
  by_id_[id] = std::move(token);
  return id;
}

const AddedToken* AddedVocabulary::find(std::string_view content) const {
  const auto entry = ids_.find(content);
  return entry == ids_.end() ? nullptr : find(entry->second);
}

const AddedToken* AddedVocabulary::find(int32_t id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : &entry->second;
}

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens)
    : tokens_(std::move(tokens)), word_character_(Pattern::regex(R"([\w\p{Join_Control}])")) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  // If two tokens normalise to the same text, the special one wins.
  std::ranges::stable_sort(
      tokens_, {}, [](const AddedToken& token) { return std::pair(std::string_view(token.content), !token.special); });
  for (const AddedToken& token : tokens_) starts_token_[static_cast<uint8_t>(token.content[0])] = true;
}

// Walks the sorted tokens as a trie: each byte narrows the range to those that match so far, with the shortest first.
const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> candidates = tokens_;
  for (size_t at = 0; at < text.size() && !candidates.empty(); ++at) {
    const auto byte_at = [at](std::string_view bytes) {
      return at < bytes.size() ? static_cast<uint8_t>(bytes[at]) : -1;
    };
    candidates = std::ranges::equal_range(candidates, byte_at(text), {},
                                          [&](const AddedToken& token) { return byte_at(token.content); });
    if (!candidates.empty() && candidates[0].content.size() == at + 1) longest = candidates.data();
  }
  return longest;
}

bool AddedTokenFinder::touches_word(std::string_view text, Span span) const {
  std::string neighbours;
  if (span.begin > 0) neighbours += char_before(text, span.begin);
  if (span.end < text.size()) neighbours += char_at(text, span.end);
  std::vector<Span> matches;
  word_character_.find_all(neighbours, matches);
  return !matches.empty();
}

std::vector<AddedTokenFinder::Part> AddedTokenFinder::split(const Piece& piece) const {
  const std::string_view text = piece.text();
  std::vector<Part> parts;
  size_t done = 0;
  // The end of the last run of spaces. Without it, white-space tokens with rstrip would rescan the run, in quadratic
  // time.
  size_t spaces_end = 0;
  for (size_t at = tokens_.empty() ? text.size() : 0; at < text.size();) {
    const AddedToken* token = starts_token_[static_cast<uint8_t>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    Span span{at, at + token->content.size()};
    at = span.end;
    if (token->single_word && touches_word(text, span)) continue;
    if (token->lstrip) {
      while (span.begin > done && is_space(char_before(text, span.begin))) {
        span.begin -= char_before(text, span.begin).size();
      }
      span.begin = std::max(span.begin, done);
    }
    if (token->rstrip) {
      spaces_end = std::max(spaces_end, span.end);
      while (spaces_end < text.size() && is_space(char_at(text, spaces_end))) spaces_end += char_size(text[spaces_end]);
      span.end = spaces_end;
    }
    if (done < span.begin) parts.push_back({piece.slice(done, span.begin), kNoToken});
    if (span.begin < span.end) parts.push_back({piece.slice(span.begin, span.end), token->id});
    done = span.end;
  }
  if (done < text.size()) parts.push_back({piece.slice(done, text.size()), kNoToken});
  return parts;
}

}  // namespace graft::text
