// The "decoder" of tokenizer.json, which turns tokens back into text.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

class Node;

// It accepts only chains of steps in which a token's bytes don't depend on later tokens, and leaves invalid UTF-8 as it
// is. So decoding a prefix of the tokens gives a prefix of the text, which streaming needs.
class Decoder {
 public:
  explicit Decoder(const Node& node);

  struct Token {
    std::string_view text;
    bool in_vocabulary;  // An added token outside the vocabulary is plain text, not in the byte-level alphabet.
  };
  std::string decode(const std::vector<Token>& tokens) const;

 private:
  // What the next step of the chain would receive: separate tokens, runs of fallback bytes, or one fused text.
  enum class Stage { kTokens, kByteRuns, kText };

  void read(const Node& node);
  void read_token_step(const Node& node);

  std::vector<std::function<void(std::string& token, bool is_first)>> steps_;
  Stage stage_ = Stage::kTokens;
  bool byte_level_ = false;
  std::string separator_;
  std::string stripped_;  // Removed from the start of the text, up to strip_count_ times.
  int strip_count_ = 0;
};

}  // namespace graft::text
