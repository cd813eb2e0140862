#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

class Node;

// The "decoder" of tokenizer.json. Only chains in which a token's bytes don't depend on later tokens are accepted,
// and broken UTF-8 is left as it is, so the text of a prefix is a prefix of the text.
class Decoder {
 public:
  explicit Decoder(const Node& node);

  struct Token {
    std::string_view text;
    bool in_vocabulary;  // An added token outside it is plain text, not a byte-level spelling.
  };
  std::string decode(const std::vector<Token>& tokens) const;

 private:
  // What the chain's next step would be given.
  enum class Stage { kTokens, kByteRuns, kText };

  void read(const Node& node);
  void read_token_step(const Node& node);

  std::vector<std::function<void(std::string& token, bool is_first)>> steps_;
  Stage stage_ = Stage::kTokens;
  bool byte_level_ = false;
  std::string separator_;
  std::string stripped_;  // Taken off the start of the text, up to strip_count_ times.
  int strip_count_ = 0;
};

}  // namespace graft::text
