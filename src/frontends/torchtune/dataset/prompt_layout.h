#pragma once

#include "data/example.h"
#include "frontends/torchtune/dataset/turns.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::torchtune {

// torchtune's tokenizers for Llama 3 and Qwen2.5. They lay a conversation out by themselves, with no chat template.
class PromptLayout {
 public:
  explicit PromptLayout(const TokenizerSettings& settings);

  struct Sample {
    data::Example example;  // Its first token may have a label.
    bool cut = false;
  };
  Sample encode(const std::vector<Turn>& turns) const;

 private:
  using Ids = std::vector<int32_t>;

  int32_t special(std::string_view name) const;
  void add_plain(std::string_view text, Ids& ids) const;
  void add_with_specials(std::string_view text, Ids& ids) const;
  void add_llama_turn(const Turn& turn, Ids& ids) const;
  void add_qwen_turn(const Turn& turn, bool is_last, Ids& ids) const;

  TokenizerSettings settings_;
  text::Tokenizer tokenizer_;  // It has no special tokens, so it encodes their text as ordinary text.
  std::map<std::string, int32_t, std::less<>> specials_;
};

}  // namespace graft::torchtune
