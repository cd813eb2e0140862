// An input is a model's tokenizer files, in any of their forms, and perhaps a text.
#include "text/tokenizer/tokenizer.h"

#include <bit>

#include "fuzz/target.h"
#include "text/detokenizer.h"
#include "text/tokenizer/files/save.h"
#include "text/tokenizer/unicode.h"

namespace graft::fuzz {
namespace {

constexpr std::string_view kSampleText = "<s> ab  Abc's 123\r\n\te\u0301 ﬁİ 한글 🙂<x> a▁b</s>";

std::string proto_bytes(int number, const std::string& bytes) {  // Under 128 of them.
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string sentencepiece_seed() {
  std::string model;
  float score = 0;
  for (const auto& [text, kind] : std::initializer_list<std::pair<const char*, char>>{{"<unk>", 2},
                                                                                      {"<s>", 3},
                                                                                      {"</s>", 3},
                                                                                      {"<x>", 4},
                                                                                      {"▁", 1},
                                                                                      {"a", 1},
                                                                                      {"b", 1},
                                                                                      {"ab", 1},
                                                                                      {"▁ab", 1},
                                                                                      {"z", 5}}) {
    const auto bits = std::bit_cast<std::array<char, 4>>(score--);
    model += proto_bytes(1, proto_bytes(1, text) + '\x15' + std::string(bits.data(), 4) + '\x18' + kind);
  }
  return model + proto_bytes(2, "\x18\x02") + proto_bytes(3, std::string("\x18\x01\x20\0", 4));
}

std::string tiktoken_seed() {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string ranks;
  for (int byte = 0; byte < 256; ++byte)
    ranks += fmt::format("{}{}== {}\n", kDigits[byte >> 2], kDigits[byte % 4 << 4], byte);
  return ranks + "YWI= 256\nIGFi 257\n";
}

std::vector<std::string> tokenizer_seeds() {
  constexpr std::string_view kByteLevel = R"json({"normalizer":{"type":"NFC"},"pre_tokenizer":{"type":"Sequence",
"pretokenizers":[{"type":"Split","pattern":{"Regex":"(?i:'s)|[^\\r\\p{L}]?\\p{L}+|\\d{1,3}|\\s+(?!\\S)"},
"behavior":"Isolated","invert":false},{"type":"Digits"},{"type":"ByteLevel","use_regex":false}]},
"added_tokens":[{"id":5,"content":"<s>","special":true,"rstrip":true},{"id":6,"content":"ab","single_word":true}],
"post_processor":{"type":"RobertaProcessing","cls":["<s>",5],"sep":["<s>",5]},"decoder":{"type":"ByteLevel"},
"model":{"vocab":{"a":0,"b":1,"Ġ":2,"Ġa":3,"bb":4},"merges":["Ġ a","b b"],"ignore_merges":true}})json";
  constexpr std::string_view kMarked = R"({"normalizer":{"type":"Sequence","normalizers":[{"type":"NFKD"},
{"type":"Lowercase"},{"type":"Prepend","prepend":"▁"},{"type":"Replace","pattern":{"String":" "},"content":"▁"}]},
"decoder":{"type":"Sequence","decoders":[{"type":"Replace","pattern":{"Regex":"▁+"},"content":" "},
{"type":"ByteFallback"},{"type":"Fuse"},{"type":"Strip","content":" ","start":1,"stop":0}]},
"added_tokens":[{"id":5,"content":"<x>","lstrip":true}],"model":{"type":"BPE","unk_token":"?","fuse_unk":true,
"byte_fallback":true,"vocab":{"?":0,"▁":1,"a":2,"▁a":3,"<0x62>":4},"merges":[["▁","a"]]}})";
  constexpr std::string_view kMetaspace = R"({"pre_tokenizer":{"type":"Metaspace","replacement":"▁",
"prepend_scheme":"first"},"decoder":{"type":"Metaspace","replacement":"▁"},"post_processor":{"type":"Sequence",
"processors":[{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},{"Sequence":{"id":"A"}}],
"special_tokens":{"s":{"ids":[0]}}}]},"model":{"vocab":{"▁":0,"a":1,"aa":2},"merges":["a a"]}})";
  constexpr std::string_view kConfig = R"({"tokenizer_class":"LlamaTokenizer","legacy":false,"add_eos_token":true,
"eos_token":{"content":"</s>"},"extra_special_tokens":["<y>"],"added_tokens_decoder":{"9":{"content":"<z>"}}})";
  return {with_files({{"tokenizer.json", kByteLevel}}),
          with_files({{"tokenizer.json", kMarked}, {"text", " A<x> b"}}),
          with_files({{"tokenizer.json", kMetaspace}, {"text", std::string(60, 'a')}}),
          with_files({{"tokenizer.model", sentencepiece_seed()}}),
          with_files({{"tokenizer.model", sentencepiece_seed()}, {"tokenizer_config.json", kConfig}}),
          with_files({{"tokenizer_config.json", R"({"added_tokens_decoder":{"258":{"content":"<s>"}}})"},
                      {"tokenizer.model", tiktoken_seed()}}),
          with_files({{"vocab.json", R"({"a":0,"b":1,"ab":2})"},
                      {"merges.txt", "#version: 0.2\na b\n"},
                      {"config.json", R"({"model_type":"roberta"})"},
                      {"added_tokens.json", R"({"<x>":3})"},
                      {"special_tokens_map.json", R"({"bos_token":"<s>"})"}})};
}

constexpr std::string_view kTokenizerWords =
    R"x(null true false "" [] {} NFD NFKC Removed Contiguous MergedWithNext MergedWithPrevious always never Qwen2 GPT2 )x"
    R"x(GPTNeoX "normalized":true, "lstrip":true, "rstrip":true, "split":false, "add_prefix_space":false, )x"
    R"x("fix_mistral_regex":true, "pad_token":"a", {"type":"Lowercase"}, \\b \\w \\W \\h \\z \\A \\K \\G \\R \\X \\x{41} )x"
    R"x(\\u0041 \\p{Han} \\P{^L} [[:alpha:]] && (?<=a) (?<!a) (?=a) (?> (?i) (?m) (?x) (?<n> *+ +? {,2} {2,} ^ $ | )x"
    R"x(\u0000 \ud83d \u0301 ▁ Ġ <0x41>)x";

void use_tokenizer(const text::Tokenizer& tokenizer, std::string_view text) {
  const text::Encoding encoding = tokenizer.encode(text, text::Tokenizer::Specials::kAutomatic);
  require(encoding.ids.size() == encoding.spans.size(), "each token has a span");
  for (const int32_t id : encoding.ids) require(id >= 0 && id < tokenizer.size(), "ids are in the vocabulary");
  for (const auto [begin, end] : encoding.spans) require(begin <= end && end <= text.size(), "spans are in the text");
  tokenizer.decode(encoding.ids);
  text::Detokenizer detokenizer(tokenizer);
  std::string reply;
  for (const int32_t id : encoding.ids) reply += detokenizer.add(id);
  for (int32_t id = 0; id < 8; ++id) reply += detokenizer.add(id);
  reply += detokenizer.finish();
  require(text::valid_utf8_size(reply) == reply.size(), "a reply is UTF-8");
}

}  // namespace

Target tokenizer(const fs::path& scratch) {
  const auto run = [scratch](std::string_view bytes) {
    put_files(scratch, bytes,
              {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json", "config.json",
               "added_tokens.json", "special_tokens_map.json", "text"});
    const text::Tokenizer loaded = text::Tokenizer::load(scratch);
    use_tokenizer(loaded, kSampleText);
    if (fs::exists(scratch / "text")) use_tokenizer(loaded, read_file(scratch / "text"));
    may_refuse([&] { text::save_tokenizer(scratch, {"<new>"}, "<pad>").config.dump(); });
  };
  return {run, tokenizer_seeds(), split(kTokenizerWords, " ")};
}

}  // namespace graft::fuzz
