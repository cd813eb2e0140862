// Writes a tiny Llama with random weights and one token for each byte, for when no real model can be downloaded.
// Usage: demo_tiny_model FOLDER
#include <ATen/Context.h>
#include <ATen/ops/randn.h>

#include "base/json.h"
#include "formats/safetensors.h"

namespace graft {
namespace {

constexpr int64_t kEndToken = 256;
constexpr int64_t kHidden = 96;
constexpr int64_t kIntermediate = 192;
constexpr int64_t kBlocks = 3;

// Byte-level BPE spells a printable byte as that code point, and the others as U+0100 onwards.
Json byte_vocabulary() {
  Json vocabulary;
  for (int byte = 0, unprintable = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    vocabulary[Json::parse(fmt::format(R"("\u{:04x}")", printable ? byte : 256 + unprintable++)).get<std::string>()] =
        byte;
  }
  return vocabulary;
}

void write_tokenizer(const fs::path& folder) {
  const Json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", true}};
  const Json end = {{"id", kEndToken},      {"content", "<end>"}, {"special", true}, {"normalized", false},
                    {"single_word", false}, {"lstrip", false},    {"rstrip", false}};
  write_json(folder / "tokenizer.json",
             {{"added_tokens", Json::array({end})},
              {"pre_tokenizer", byte_level},
              {"decoder", byte_level},
              {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}});
  write_json(folder / "tokenizer_config.json",
             {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"eos_token", "<end>"}});
  write_file(folder / "chat_template.jinja", "{% for message in messages %}{{ message.content }}<end>{% endfor %}");
}

void write_weights(const fs::path& folder) {
  write_json(folder / "config.json", {{"model_type", "llama"},
                                      {"vocab_size", kEndToken + 1},
                                      {"hidden_size", kHidden},
                                      {"intermediate_size", kIntermediate},
                                      {"num_hidden_layers", kBlocks},
                                      {"num_attention_heads", 6},
                                      {"tie_word_embeddings", true},
                                      {"eos_token_id", kEndToken}});
  at::manual_seed(0);
  formats::NamedTensors tensors;
  const auto matrix = [&](const std::string& module, int64_t out, int64_t in) {
    tensors["model." + module + ".weight"] = at::randn({out, in}) * 0.05;
  };
  const auto norm = [&](const std::string& module) { tensors["model." + module + ".weight"] = at::ones({kHidden}); };
  matrix("embed_tokens", kEndToken + 1, kHidden);
  norm("norm");
  for (int64_t index = 0; index < kBlocks; ++index) {
    const std::string block = fmt::format("layers.{}.", index);
    for (const char* module : {"input_layernorm", "post_attention_layernorm"}) norm(block + module);
    for (const char letter : {'q', 'k', 'v', 'o'})
      matrix(fmt::format("{}self_attn.{}_proj", block, letter), kHidden, kHidden);
    for (const char* module : {"mlp.gate_proj", "mlp.up_proj"}) matrix(block + module, kIntermediate, kHidden);
    matrix(block + "mlp.down_proj", kHidden, kIntermediate);
  }
  formats::write_safetensors(folder / "model.safetensors", tensors);
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("usage: demo_tiny_model FOLDER");
    graft::fs::create_directories(argv[1]);
    graft::write_tokenizer(argv[1]);
    graft::write_weights(argv[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
