// Shows what the tokenizer does, for tests/parity/test_tokenizer.py.
// Usage: tokenizer_probe FOLDER < TEXTS. Input and output are fields: a 64-bit size, then that many bytes.
// The output opens with size(), the special ids, and bos, eos, pad and unk. For each text there follow its ids with
// automatic special tokens, their spans, its ids without them, and those decoded.
#include <iostream>

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace {

using graft::text::Encoding;
using graft::text::Tokenizer;

template <class Range>
void write_field(const Range& items) {
  const uint64_t size = items.size() * sizeof(items[0]);
  std::cout.write(reinterpret_cast<const char*>(&size), sizeof(size));
  std::cout.write(reinterpret_cast<const char*>(items.data()), size);
}

bool read_field(std::string& text) {
  uint64_t size = 0;
  if (!std::cin.read(reinterpret_cast<char*>(&size), sizeof(size))) return false;
  text.resize(size);
  return static_cast<bool>(std::cin.read(text.data(), size));
}

void describe(const Tokenizer& tokenizer) {
  write_field(std::vector{tokenizer.size()});
  std::vector<int32_t> special_ids;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.is_special(id)) special_ids.push_back(id);
  }
  write_field(special_ids);
  const auto& [bos, eos, pad, unk] = tokenizer.special_tokens();
  for (const auto& token : {bos, eos, pad, unk}) write_field(token.value_or(""));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw graft::InputError("usage: tokenizer_probe FOLDER < TEXTS");
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  const Tokenizer tokenizer = Tokenizer::load(argv[1]);
  describe(tokenizer);
  for (std::string text; read_field(text);) {
    const Encoding automatic = tokenizer.encode(text, Tokenizer::Specials::kAutomatic);
    const Encoding plain = tokenizer.encode(text, Tokenizer::Specials::kNone);
    write_field(automatic.ids);
    write_field(automatic.spans);
    write_field(plain.ids);
    write_field(tokenizer.decode(plain.ids));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
