// Tests of what can't be compared with `tokenizers`: byte spans, streaming, threads and refusals. tests/parity checks
// the ids.
#include "text/tokenizer/tokenizer.h"

#include <fstream>
#include <future>
#include <random>

#include "support/files.h"
#include "text/detokenizer.h"

namespace graft::text {
namespace {

using ::testing::ElementsAre;
using testing::refused_with;
using testing::TemporaryFolder;

constexpr auto kNone = Tokenizer::Specials::kNone;

// a, b, ▁, ab, ▁ab, aa, é and <s> are ids 0 to 7, and the fallback bytes follow.
std::string description(std::string_view components, std::string_view model_options = "") {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += fmt::format(R"(, "<0x{:02X}>": {})", byte, 8 + byte);
  return fmt::format(R"({{{} "model": {{{} "byte_fallback": true, "merges": ["a b", ["▁", "ab"], "a a"],
      "vocab": {{"a": 0, "b": 1, "▁": 2, "ab": 3, "▁ab": 4, "aa": 5, "é": 6, "<s>": 7{}}}}}}})",
                     components, model_options, bytes);
}

constexpr std::string_view kComponents = R"(
  "added_tokens": [{"id": 7, "content": "<s>", "special": true, "rstrip": true}],
  "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"Regex": " +"}, "content": "▁"}]},
  "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 7], "sep": ["<s>", 7]},
  "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},)";

Tokenizer load(std::string_view json, std::string_view config = "{}") {
  const TemporaryFolder folder;
  folder.write("tokenizer.json", json);
  folder.write("tokenizer_config.json", config);
  return Tokenizer::load(folder.path());
}

std::vector<std::string_view> covered(std::string_view text, const Encoding& encoding) {
  std::vector<std::string_view> parts;
  parts.reserve(encoding.spans.size());
  for (const auto [begin, end] : encoding.spans) parts.push_back(text.substr(begin, end - begin));
  return parts;
}

TEST(Tokenizer, SpansAreOriginalBytesThroughNormalizers) {
  const std::string_view text = "ab   abe\u0301ñ<s> ab";
  const Encoding encoding = load(description(kComponents)).encode(text, Tokenizer::Specials::kAutomatic);
  EXPECT_THAT(encoding.ids, ElementsAre(7, 4, 4, 6, 8 + 0xC3, 8 + 0xB1, 7, 4, 7));
  EXPECT_THAT(covered(text, encoding), ElementsAre("", "ab", "   ab", "e\u0301", "\xC3", "\xB1", "<s> ", "ab", ""));
}

TEST(Tokenizer, DecodingAPrefixGivesAPrefix) {
  const Tokenizer tokenizer = load(description(kComponents));
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int32_t> ids;
    std::string before;
    while (ids.size() < 12) {
      ids.push_back(random() % (random() % 2 == 0 ? 8 : 270));
      const std::string after = tokenizer.decode(ids);
      ASSERT_THAT(after, ::testing::StartsWith(before));
      before = after;
    }
  }
  EXPECT_EQ(tokenizer.decode({4, -1, 4, 9999, 8 + 0xC3}), "ab ab\xC3");
}

TEST(Detokenizer, MatchesDecodingAllTokensAtOnce) {
  const Tokenizer tokenizer = load(description(kComponents));
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    Detokenizer detokenizer(tokenizer);
    std::vector<int32_t> ids = {0};
    std::string text = "a";
    while (ids.size() < 12) {
      ids.push_back(random() % (random() % 2 == 0 ? 8 : 270));
      text += detokenizer.add(ids.back());
    }
    ASSERT_EQ(text + detokenizer.finish(), with_valid_utf8(tokenizer.decode(ids)));
  }
}

TEST(Detokenizer, WaitsOnlyForWhatCanStillBecomeACharacter) {
  Detokenizer detokenizer(load(description(kComponents)));
  const auto add = [&](std::string_view bytes) {
    std::vector<std::string> pieces;
    for (const unsigned char byte : bytes) pieces.push_back(detokenizer.add(8 + byte));
    return pieces;
  };
  EXPECT_THAT(add("😀"), ElementsAre("", "", "", "😀"));
  EXPECT_THAT(add("\xE2\x82!\xFF"), ElementsAre("", "", "\uFFFD!", "\uFFFD"));
  EXPECT_THAT(add("\xED\xA0\xC3"), ElementsAre("", "\uFFFD\uFFFD", ""));  // A surrogate's first two bytes.
  EXPECT_EQ(detokenizer.finish(), "\uFFFD");
}

TEST(Tokenizer, AddedTokenIsNotDecodedAsAByteLevelSpelling) {
  const Tokenizer tokenizer =
      load(description(R"("added_tokens": [{"id": 264, "content": "<café>"}], "decoder": {"type": "ByteLevel"},)"));
  EXPECT_EQ(tokenizer.decode({264, 6}), "<café>\xE9");
}

TEST(Tokenizer, FindsTokensAndSkipsAByteOrderMark) {
  const Tokenizer tokenizer = load("\xEF\xBB\xBF" + description(""), R"({"pad_token": "<pad>"})");
  EXPECT_EQ(tokenizer.find("▁ab"), 4);
  EXPECT_EQ(tokenizer.find("<pad>"), 264);
  EXPECT_EQ(tokenizer.find("ba"), std::nullopt);
}

TEST(Tokenizer, AddsNoDefaultTokenThatTheVocabularyLacks) {
  const Tokenizer tokenizer = load(description(""), R"({"tokenizer_class": "LlamaTokenizerFast"})");
  EXPECT_EQ(tokenizer.special_tokens().bos, "<s>");
  EXPECT_EQ(tokenizer.special_tokens().eos, std::nullopt);
  EXPECT_EQ(tokenizer.size(), 264);
}

// Quadratic work on these would take hours.
TEST(Tokenizer, EncodesAMegabyteWord) {
  constexpr size_t kSize = 1 << 20;
  EXPECT_EQ(load(description("")).encode(std::string(kSize, 'a'), kNone).ids, std::vector(kSize / 2, 5));
  // A repeated group outgrows the JIT's stack.
  const Tokenizer tokenizer = load(
      description(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(?:ab|a)+"}, "behavior": "Isolated"},)"));
  EXPECT_EQ(tokenizer.encode(std::string(kSize / 8, 'a'), kNone).ids, std::vector(kSize / 16, 5));
}

TEST(Tokenizer, ThreadsAgree) {
  std::mt19937 random(0);
  std::string text;
  while (text.size() < 100'000) text += "ab "[random() % 3];
  const std::vector<int32_t> expected = load(description(kComponents)).encode(text, kNone).ids;
  const Tokenizer shared = load(description(kComponents));
  std::vector<std::future<Encoding>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, [&] { return shared.encode(text, kNone); });
  for (auto& result : results) EXPECT_EQ(result.get().ids, expected);
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  const Tokenizer tokenizer = load(description(""));
  for (const std::string bad : {"\x80", "\xC3", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x96 "}) {
    EXPECT_THAT([&] { tokenizer.encode("aé" + bad, kNone); }, refused_with("not valid UTF-8 at byte 3"));
  }
}

void expect_refused(const std::string& json, const std::string& message, std::string_view config = "{}") {
  EXPECT_THAT([&] { load(json, config); }, refused_with(message));
}

TEST(Tokenizer, RefusesByName) {
  expect_refused(description("", R"("type": "Unigram",)"), "tokenizer.json: model: Unigram is not supported");
  expect_refused(description("", R"("dropout": 0.1,)"), "model.dropout: is not supported");
  expect_refused(description("", R"("end_of_word_suffix": "</w>",)"), "model.end_of_word_suffix: is not supported");
  expect_refused(description(R"("normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]},)"),
                 "normalizer.normalizers[0]: Precompiled is not supported");
  expect_refused(description(R"("pre_tokenizer": {"type": "Whitespace"},)"), "Whitespace is not supported");
  expect_refused(description(R"("post_processor": {"type": "BertProcessing"},)"), "BertProcessing is not supported");
  expect_refused(description(R"("decoder": {"type": "CTC"},)"), "CTC is not supported");
  expect_refused(description(R"("pre_tokenizer": {"type": "Sequence",
      "pretokenizers": [{"type": "ByteLevel"}, {"type": "Digits"}]},)"),
                 "Digits after ByteLevel");
  expect_refused(description(R"("decoder": {"type": "Sequence",
      "decoders": [{"type": "Fuse"}, {"type": "ByteFallback"}]},)"),
                 "ByteFallback is not supported after");
  expect_refused(description(""), "split_special_tokens is not supported", R"({"split_special_tokens": true})");
  expect_refused(description(""), "fix_mistral_regex", R"({"fix_mistral_regex": true})");
}

TEST(Tokenizer, RefusesPatternsThatPcre2WouldMisread) {
  for (const std::string pattern : {R"(\\h)", R"(\\b)", "[a-z&&b]", "[[:alpha:]]", "a{1,3}+", "(?m:.)"}) {
    expect_refused(
        description(R"("normalizer": {"type": "Replace", "content": "", "pattern": {"Regex": ")" + pattern + "\"}},"),
        "is not supported in a regular expression");
  }
}

std::string copies(std::string_view item, int count) {
  std::string list(item);
  while (--count > 0) list.append(",").append(item);
  return list;
}

TEST(Tokenizer, StopsAPatternThatBacktracksButNotALongRun) {
  const auto splitting = [](const std::string& pattern) {
    return load(description(R"("pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" +
                            pattern + "\"}},"));
  };
  EXPECT_THAT([&] { splitting("(a|aa)+$").encode(std::string(90, 'a') + "b", kNone); }, refused_with("backtracks"));
  const std::string spaces(3'000'000, ' ');
  EXPECT_EQ(splitting(R"(\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)").encode(spaces, kNone).ids.size(), spaces.size());
}

TEST(Tokenizer, StopsStepsThatMultiplyTheText) {
  const auto sequence = [](const char* stage, const char* list, std::string_view steps, int count) {
    return description(fmt::format(R"("{}": {{"type": "Sequence", "{}": [{}]}},)", stage, list, copies(steps, count)));
  };
  constexpr std::string_view kDoubling = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})";
  constexpr std::string_view kPrefixing = R"({"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated"},
      {"type": "Metaspace", "replacement": "a"}, {"type": "Metaspace", "replacement": "b"})";
  const auto too_long = refused_with("32 times as long");
  EXPECT_THAT([&] { load(sequence("normalizer", "normalizers", kDoubling, 60)).encode("a", kNone); }, too_long);
  EXPECT_THAT([&] { load(sequence("pre_tokenizer", "pretokenizers", kPrefixing, 60)).encode("a", kNone); }, too_long);
  EXPECT_THAT([&] { load(sequence("decoder", "decoders", kDoubling, 60)).decode({0}); }, too_long);
  expect_refused(sequence("normalizer", "normalizers", R"({"type": "NFC"})", 1001), "limit of 1000 steps");
  expect_refused(sequence("pre_tokenizer", "pretokenizers", R"({"type": "Digits"})", 1001), "limit of 1000 steps");
  expect_refused(description(fmt::format(R"("post_processor": {{"type": "TemplateProcessing", "single": [{}],
                                             "special_tokens": {{"s": {{"ids": [{}]}}}}}},)",
                                         copies(R"({"SpecialToken": {"id": "s"}})", 40), copies("0", 40))),
                 "limit of 1000 added ids");

  std::string longest;  // NFKD spells this ligature in 18 letters.
  for (int i = 0; i < 1000; ++i) longest += "\uFDFA";
  EXPECT_EQ(load(description(R"("normalizer": {"type": "NFKD"},)")).encode(longest, kNone).ids.size(), 33'000);
}

TEST(Tokenizer, LocatesBrokenFiles) {
  expect_refused("", "tokenizer.json: not valid JSON");
  expect_refused(R"({"model": {"vocab": {"a": -1}, "merges": []}})", "model.vocab: the id of 'a'");
  expect_refused(R"({"model": {"vocab": {"a": 0}, "merges": ["a a"]}})", "model.merges: 'aa' is not in the vocabulary");
  expect_refused(description(""), "eos_token must be a string", R"({"eos_token": 2})");
  const TemporaryFolder folder;
  EXPECT_THAT([&] { Tokenizer::load(folder.path()); }, refused_with("has no tokenizer.json"));
}

TEST(Tokenizer, ADamagedFileWorksOrIsAnInputError) {
  const std::string whole = description(kComponents);
  const TemporaryFolder folder;
  std::mt19937 random(0);
  int loaded = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string json = whole;
    json[random() % json.find("<0x02>")] = "019a \\[({"[random() % 9];
    std::ofstream(folder.path() / "tokenizer.json") << json;  // Not folder.write(), which waits for the disk.
    try {
      const Tokenizer tokenizer = Tokenizer::load(folder.path());
      const Encoding encoding = tokenizer.encode("ab  añ<s> b", Tokenizer::Specials::kAutomatic);
      EXPECT_THAT(encoding.ids, ::testing::Each(::testing::Lt(tokenizer.size())));
      tokenizer.decode(encoding.ids);
      ++loaded;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("tokenizer.json"));
    }
  }
  EXPECT_GT(loaded, 0);
}

}  // namespace
}  // namespace graft::text
