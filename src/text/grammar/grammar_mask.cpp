#include "text/grammar/grammar_mask.h"

#include <limits>

#include "text/grammar/matcher.h"

namespace graft::text {
namespace {

// These bound a reply's memory: a set takes over a kilobyte, and a mask a byte for each token.
constexpr size_t kMostSets = 2048;
constexpr size_t kMostMasks = 8;

class GrammarMask final : public TokenMask {
 public:
  GrammarMask(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const TokenTrie> tokens)
      : matcher_(std::move(grammar)),
        tokens_(std::move(tokens)),
        set_(matcher_.starting_at({matcher_.grammar().start})) {}

  void start(int32_t likeliest) override {
    const Grammar& grammar = matcher_.grammar();
    if (grammar.voluntary_start &&
        after(matcher_.starting_at({*grammar.voluntary_start}), likeliest) != Matcher::kNowhere)
      set_ = matcher_.starting_at({grammar.start, *grammar.voluntary_start});
  }

  bool allows(int32_t token) override { return after(set_, token) != Matcher::kNowhere; }
  bool is_complete() override { return matcher_.is_complete(set_); }

  void apply(std::span<float> logits) override {
    if (!masks_.contains(set_) && masks_.size() == kMostMasks) masks_.clear();
    std::vector<uint8_t>& allowed = masks_[set_];
    if (allowed.empty()) allowed = allowed_tokens();
    allowed.resize(std::max(allowed.size(), logits.size()));
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    for (size_t token = 0; token < logits.size(); ++token) logits[token] = allowed[token] != 0 ? logits[token] : kNever;
  }

  void advance(int32_t token) override {
    set_ = after(set_, token);
    if (matcher_.sets() <= kMostSets) return;
    set_ = matcher_.forget_all_but(set_);
    masks_.clear();
  }

 private:
  Matcher::Set after(Matcher::Set set, int32_t token) {
    const bool has_bytes = token < std::ssize(tokens_->bytes) && !tokens_->bytes[token].empty();
    return has_bytes ? matcher_.step(set, tokens_->bytes[token]) : Matcher::kNowhere;
  }

  std::vector<uint8_t> allowed_tokens() {
    std::vector<uint8_t> allowed(tokens_->bytes.size());
    std::vector<Matcher::Set> before(tokens_->longest + 1, set_);  // The set before the byte at each depth.
    const std::vector<TokenTrie::Node>& nodes = tokens_->nodes;
    for (int32_t index = 0; index < std::ssize(nodes);) {
      const TokenTrie::Node& node = nodes[index];
      const Matcher::Set next = before[node.depth + 1] = matcher_.step(before[node.depth], node.byte);
      if (next != Matcher::kNowhere && node.token >= 0) allowed[node.token] = 1;
      index = next == Matcher::kNowhere ? node.after_subtree : index + 1;
    }
    for (const auto& [token, same] : tokens_->aliases) allowed[token] = allowed[same];
    return allowed;
  }

  Matcher matcher_;
  std::shared_ptr<const TokenTrie> tokens_;
  Matcher::Set set_;
  std::map<Matcher::Set, std::vector<uint8_t>> masks_;
};

}  // namespace

MakeTokenMask grammar_masks(Grammar grammar, std::shared_ptr<const TokenTrie> tokens) {
  return [shared = std::make_shared<const Grammar>(std::move(grammar)), tokens = std::move(tokens)] {
    return std::make_unique<GrammarMask>(shared, tokens);
  };
}

}  // namespace graft::text
