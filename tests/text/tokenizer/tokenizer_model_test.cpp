// Tests both kinds of tokenizer.model when they are truncated or damaged. tests/parity checks the ids.
#include <array>
#include <bit>
#include <fstream>
#include <random>

#include "support/files.h"
#include "text/tokenizer/files/load.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {
namespace {

using ::testing::ElementsAre;
using testing::refused_with;

// These encode Protocol Buffers fields whose values and lengths are below 128.
std::string key(int number, int type) {
  const int value = number << 3 | type;
  if (value < 0x80) return {static_cast<char>(value)};
  return {static_cast<char>(value | 0x80), static_cast<char>(value >> 7)};
}
std::string field(int number, int value) { return key(number, 0) + static_cast<char>(value); }
std::string field(int number, const std::string& bytes) {
  return key(number, 2) + static_cast<char>(bytes.size()) + bytes;
}

std::string piece(const std::string& text, int kind, float score = 0) {
  const auto bits = std::bit_cast<std::array<char, 4>>(score);
  return field(1, field(1, text) + key(2, 5) + std::string(bits.data(), bits.size()) + field(3, kind));
}

// "ab" has the lower id and the lower score, so it merges after "▁a".
std::string sentencepiece(const std::string& trainer = "", const std::string& normalizer = "", int kind_of_ab = 1) {
  return piece("<unk>", 2) + piece("<s>", 3) + piece("<u>", 4) + piece("ab", kind_of_ab, -9) + piece("▁a", 1, -1) +
         piece("a", 1, -2) + piece("b", 1, -3) + piece("▁", 1, -4) + field(2, field(3, 2) + trainer) +
         field(3, field(4, 0) + normalizer);
}

// Each byte, and "abc".
std::string tiktoken() {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string lines;
  for (int byte = 0; byte < 256; ++byte)
    lines += fmt::format("{}{}== {}\n", kDigits[byte >> 2], kDigits[(byte & 3) << 4], byte);
  return lines + "YWJj 256\n";
}

class TokenizerModel : public ::testing::Test {
 protected:
  Tokenizer load(std::string_view bytes) const {
    std::ofstream(folder.path() / "tokenizer.model") << bytes;  // Not folder.write(), which waits for the disk.
    return Tokenizer::load(folder.path());
  }
  std::vector<int32_t> encode(std::string_view bytes, std::string_view text) const {
    return load(bytes).encode(text, Tokenizer::Specials::kAutomatic).ids;
  }
  void expect_refused(std::string_view bytes, const std::string& message) const {
    EXPECT_THAT([&] { load(bytes); }, refused_with(message));
  }
  void configure_ranks() const {
    folder.write("tokenizer_config.json",
                 R"({"bos_token": "<s>", "added_tokens_decoder": {"257": {"content": "<s>"}}})");
  }
  void expect_damage_is_harmless(const std::string& whole) const {
    std::mt19937 random(0);
    int loaded = 0;
    for (int trial = 0; trial < 400; ++trial) {
      std::string bytes = whole;
      char& byte = bytes[random() % bytes.size()];
      byte = static_cast<char>(trial % 2 == 0 ? random() : byte ^ 1U << random() % 8);
      try {
        const Tokenizer tokenizer = load(bytes);
        const Encoding encoding = tokenizer.encode("abc añ<s><u> b", Tokenizer::Specials::kAutomatic);
        EXPECT_THAT(encoding.ids, ::testing::Each(::testing::Lt(tokenizer.size())));
        tokenizer.decode(encoding.ids);
        tokenizer_json(folder.path());
        ++loaded;
      } catch (const InputError& error) {
        EXPECT_THAT(error.what(), ::testing::HasSubstr("tokenizer.model: "));
      }
    }
    EXPECT_GT(loaded, 0);
  }

  testing::TemporaryFolder folder;
};

TEST_F(TokenizerModel, ScoresOrderTheMergesNotIds) {
  EXPECT_THAT(encode(sentencepiece(), "abab"), ElementsAre(1, 4, 6, 3));
}

TEST_F(TokenizerModel, RefusesByName) {
  expect_refused(sentencepiece(field(3, 1)), "tokenizer.model: the model type Unigram is not supported");
  expect_refused(sentencepiece(field(24, 1)), "treat_whitespace_as_suffix is not supported");
  expect_refused(sentencepiece("", field(1, "nfkc") + field(2, "rules")), R"(rule "nfkc" is not supported)");
  expect_refused(sentencepiece("", field(4, 1)), "remove_extra_whitespaces is not supported");
  expect_refused(sentencepiece("", field(5, 0)), "escape_whitespaces = false is not supported");
  expect_refused(sentencepiece() + field(5, field(2, "rules")), "denormalization_rule_tsv is not supported");
  expect_refused(sentencepiece("", "", 5), R"("ab" is marked unused)");
  expect_refused(sentencepiece("", "", 9), "piece 3 is malformed");
  expect_refused(sentencepiece() + piece("a", 1), R"(tokens 5 and 8 are both "a")");
  expect_refused("version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
}

TEST_F(TokenizerModel, RanksAreReadAsEditorsSaveThem) {
  configure_ranks();
  std::string windows = "\xEF\xBB\xBF\r\n";
  for (const char letter : tiktoken()) windows += letter == '\n' ? std::string(" \r\n") : std::string{letter};
  for (const std::string& bytes : {tiktoken(), windows}) EXPECT_THAT(encode(bytes, "abc!"), ElementsAre(257, 256, '!'));
  expect_refused(tiktoken() + "YWJk 258\n", "don't at 257");
  expect_refused(tiktoken() + "YW?k 257\n", "line 258 is not a token in base64");
}

TEST_F(TokenizerModel, EveryTruncatedSentencePieceModelIsRefused) {
  const std::string whole = sentencepiece();
  for (size_t size = 0; size < whole.size(); ++size) expect_refused(whole.substr(0, size), "download it again");
}

TEST_F(TokenizerModel, AllTruncatedRanksAreRefused) {
  configure_ranks();
  const std::string whole = tiktoken();
  for (size_t size = 0; size + 1 < whole.size(); size += size + 40 < whole.size() ? 7 : 1) {
    expect_refused(whole.substr(0, size), "download");
  }
}

TEST_F(TokenizerModel, ADamagedSentencePieceModelWorksOrIsAnInputError) { expect_damage_is_harmless(sentencepiece()); }

TEST_F(TokenizerModel, DamagedRanksWorkOrAreAnInputError) {
  configure_ranks();
  expect_damage_is_harmless(tiktoken());
}

TEST_F(TokenizerModel, AVeryLongTokenIsRefused) {
  const std::string text(8192, 'a');
  expect_refused(tiktoken() + text + " 257\n", "line 258 is past the limit of 4096 bytes");
  // The lengths are 8195 and 8192.
  expect_refused("\n\x83\x40\n\x80\x40" + text + sentencepiece(), "piece 0 is past the limit of 4096 bytes");
}

}  // namespace
}  // namespace graft::text
