#include "text/grammar/token_trie.h"

#include <algorithm>

#include "text/detokenizer.h"

namespace graft::text {

TokenTrie::TokenTrie(const Tokenizer& tokenizer, std::string_view markers) : bytes(tokenizer.size()) {
  const Detokenizer detokenizer(tokenizer);
  std::vector<int32_t> order;
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    std::string own = detokenizer.bytes_of(token);
    if (own.empty() || own.size() > UINT16_MAX ||
        (tokenizer.is_special(token) && markers.find(tokenizer.decode({token})) == std::string_view::npos))
      continue;
    longest = std::max(longest, own.size());
    bytes[token] = std::move(own);
    order.push_back(token);
  }
  std::ranges::sort(order, {}, [&](int32_t token) { return std::string_view(bytes[token]); });

  std::vector<size_t> path;  // The nodes of the last token.
  const auto close_path_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes[path.back()].after_subtree = static_cast<int32_t>(nodes.size());
  };
  for (std::string_view last; const int32_t token : order) {
    const std::string_view own = bytes[token];
    if (own == last) {
      aliases.emplace_back(token, nodes.back().token);
      continue;
    }
    close_path_to(std::ranges::mismatch(own, last).in1 - own.begin());
    while (path.size() < own.size()) {
      nodes.push_back({.depth = static_cast<uint16_t>(path.size()), .byte = static_cast<uint8_t>(own[path.size()])});
      path.push_back(nodes.size() - 1);
    }
    nodes.back().token = token;
    last = own;
  }
  close_path_to(0);
}

}  // namespace graft::text
