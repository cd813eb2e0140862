// An input is a GGUF file. Its tensors, its settings and its tokenizer are each read and used.
#include "formats/gguf.h"

#include "fuzz/target.h"
#include "import/gguf_config.h"
#include "import/gguf_tokenizer.h"
#include "import/gguf_weights.h"
#include "model/weights/loading.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::fuzz {
namespace {

std::string gguf_bytes(const fs::path& scratch, const formats::GgufMetadata& metadata,
                       const std::vector<formats::GgufTensor>& tensors) {
  formats::GgufWriter writer(scratch / "seed.gguf", metadata, tensors);
  for (const formats::GgufTensor& tensor : tensors)
    writer.append(std::vector(c10::multiply_integers(tensor.shape), 0.5F));
  writer.commit();
  return read_file(scratch / "seed.gguf");
}

formats::GgufMetadata gguf_sizes(const std::string& architecture, const std::string& more_keys) {
  formats::GgufMetadata metadata = {{"general.architecture", architecture}};
  const std::string keys = "block_count=1 embedding_length=4 attention.head_count=1 context_length=8 " + more_keys;
  for (const std::string& each : split(keys, " ")) {
    const size_t equals = each.find('=');
    metadata[architecture + "." + each.substr(0, equals)] = static_cast<uint32_t>(std::stoi(each.substr(equals + 1)));
  }
  return metadata;
}

std::vector<std::string> gguf_seeds(const fs::path& scratch) {
  using enum formats::GgufType;
  const std::vector<formats::GgufTensor> llama = {
      {"token_embd.weight", {5, 4}, kF16},      {"output_norm.weight", {4}, kF32},
      {"blk.0.attn_norm.weight", {4}, kF32},    {"blk.0.ffn_norm.weight", {4}, kF32},
      {"blk.0.attn_q.weight", {4, 4}, kBF16},   {"blk.0.attn_k.weight", {4, 4}, kF16},
      {"blk.0.attn_v.weight", {4, 4}, kF32},    {"blk.0.attn_output.weight", {4, 4}, kF16},
      {"blk.0.ffn_gate.weight", {32, 4}, kF16}, {"blk.0.ffn_up.weight", {32, 4}, kF16},
      {"blk.0.ffn_down.weight", {4, 32}, kQ8}};
  std::vector<std::string> seeds;
  for (const char* model : {"gpt2", "llama", "gemma4"}) {
    formats::GgufMetadata metadata = gguf_sizes("llama", "feed_forward_length=32");
    metadata.insert({{"tokenizer.ggml.model", model},
                     {"tokenizer.ggml.pre", "smollm"},
                     {"tokenizer.ggml.tokens", std::vector<std::string>{"<unk>", "<s>", "a", "b", "ab"}},
                     {"tokenizer.ggml.scores", std::vector<float>{0, 0, -1, -2, -3}},
                     {"tokenizer.ggml.token_type", std::vector<int32_t>{2, 3, 1, 1, 1}},
                     {"tokenizer.ggml.merges", std::vector<std::string>{"a b"}},
                     {"tokenizer.ggml.bos_token_id", 1U},
                     {"tokenizer.ggml.add_bos_token", true},
                     {"tokenizer.chat_template", "{{ messages }}"}});
    seeds.push_back(gguf_bytes(scratch, metadata, llama));
  }
  const std::string experts =
      "expert_count=4 expert_used_count=2 expert_feed_forward_length=2 "
      "expert_shared_feed_forward_length=2 feed_forward_length=2";
  const std::string recurrent =
      experts + " ssm.conv_kernel=2 ssm.group_count=1 ssm.time_step_rank=2 ssm.state_size=4 ssm.inner_size=8";
  const std::string latent = experts +
                             " rope.dimension_count=2 attention.kv_lora_rank=2 attention.key_length_mla=4 "
                             "attention.value_length_mla=2 expert_gating_func=2";
  for (const auto& [architecture, keys] : std::map<std::string, std::string>{
           {"deepseek2", latent},
           {"falcon-h1", recurrent},
           {"gemma3", "feed_forward_length=2 attention.sliding_window=2 attention.sliding_window_pattern=2"},
           {"gemma4", experts + " attention.sliding_window=2 attention.sliding_window_pattern=0 "
                                "attention.key_length_swa=2 embedding_length_per_layer_input=2"},
           {"gpt-oss", experts},
           {"granitehybrid", recurrent + " attention.head_count_kv=0"},
           {"lfm2moe", experts + " shortconv.l_cache=2 attention.head_count_kv=0"},
           {"nemotron_h_moe", recurrent},
           {"phi3", "feed_forward_length=2 rope.dimension_count=2 rope.scaling.original_context_length=4"},
           {"qwen35moe", recurrent}}) {
    std::vector<formats::GgufTensor> tensors = llama;
    if (architecture == "gemma4") tensors.push_back({"rope_freqs.weight", {2}, kF32});
    seeds.push_back(gguf_bytes(scratch, gguf_sizes(architecture, keys), tensors));
  }
  return seeds;
}

void use_gguf_tokenizer(const importing::GgufFile& file, const fs::path& folder) {
  const std::map<std::string, std::string> files = importing::tokenizer_files_of(file);
  if (files.empty()) return;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) put(folder / name, files.at(name));
  const text::Tokenizer tokenizer = text::Tokenizer::load(folder);
  tokenizer.decode(tokenizer.encode("<s>ab a", text::Tokenizer::Specials::kNone).ids);
}

constexpr std::string_view kGgufWords =
    "gemma2 glm4 glm4moe gpt2 granite granitemoe lfm2 mistral3 mistral4 olmo2 qwen2 qwen2vl qwen3 qwen35 qwen3moe "
    "qwen3vl smollm3 starcoder nemotron_h yarn linear longrope rope.scaling.type rope.scaling.factor rope.freq_base "
    "rope_freqs.weight rope_factors_long.weight output.weight attn_q.bias general.alignment split.count qwen2 "
    "llama-bpe deepseek-v3 \xff\xff\xff\xff \xff\xff\xff\x7f \x01\x01 \x0c \x0e \x17 \x27";

}  // namespace

Target gguf(const fs::path& scratch) {
  const auto run = [scratch](std::string_view bytes) {
    const importing::GgufFile file = importing::read_gguf(put(scratch / "model.gguf", bytes));
    size_t all = 0;
    for (const auto& [name, tensor] : file.tensors) {
      require(tensor.rows.expanded().numel() == c10::multiply_integers(tensor.shape), "a tensor has its shape");
      all += tensor.rows.values.nbytes();
    }
    require(all <= bytes.size(), "the tensors are no larger than their file");
    may_refuse([&] { use_gguf_tokenizer(file, scratch); });
    model::Config config = model::read_config(Settings(importing::config_of(file), file.name));
    may_refuse([&] { model::load_decoder(importing::open_gguf_model(file, std::move(config))); });
  };
  return {run, gguf_seeds(scratch), split(kGgufWords, " ")};
}

}  // namespace graft::fuzz
