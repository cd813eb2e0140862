// An input is files of a model or an adapter: weights, their index, config.json and adapter_config.json.
#include "formats/safetensors.h"

#include <bit>

#include "base/checksum.h"
#include "formats/model_weights.h"
#include "formats/peft.h"
#include "fuzz/target.h"
#include "model/families/families.h"

namespace graft::fuzz {
namespace {

// Weights that open with a brace are given the length of their first line, which few mutations would get right.
void add_header_length(std::string_view name, std::string& bytes) {
  if (!name.ends_with(".safetensors") || !bytes.starts_with('{')) return;
  const uint64_t length = std::min(bytes.find('\n'), bytes.size() - 1) + 1;
  bytes.insert(0, std::bit_cast<std::array<char, 8>>(length).data(), 8);
}

void read_every_tensor(const formats::NamedTensors& tensors, size_t input_bytes) {
  size_t all = 0;
  for (const auto& [name, tensor] : tensors) {
    checksum({static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()});
    all += tensor.nbytes();
    formats::release_pages(tensor);
  }
  require(all <= input_bytes, "the tensors are no larger than their files");
}

void use_adapter(const formats::PeftAdapter& adapter) {
  to_json(adapter.config).dump();
  for (const auto& [module, tensors] : modules_of(adapter)) {
    require(adapter.config.rank_of(module) > 0, "a rank is positive");
    adapter.config.scale_of(module);
    adapter.config.saves(module);
    adapter.config.token_ids_of(module, true);
  }
}

std::vector<std::string> weights_seeds() {
  const std::string two = R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},)"
                          R"("b":{"dtype":"U8","shape":[],"data_offsets":[8,9]}})"
                          "\n123456789";
  const std::string empty = R"({"c":{"dtype":"BF16","shape":[0,3],"data_offsets":[0,0]}})";
  std::string whole = two;
  add_header_length(".safetensors", whole);
  std::vector<std::string> seeds = {
      with_files({{"model.safetensors", two}}), with_files({{"model.safetensors", whole}}),
      with_files({{"model.safetensors.index.json", R"({"weight_map":{"a":"1.safetensors","c":"2.safetensors"}})"},
                  {"1.safetensors", two},
                  {"2.safetensors", empty}}),
      with_files({{"adapter_config.json", R"({"peft_type":"LORA","r":2,"lora_alpha":4,"lora_dropout":0.1,"bias":"all",
"rank_pattern":{"layers\\.\\d+\\.(q|k)_proj":1},"alpha_pattern":{"^m.*j":2.5},"modules_to_save":["norm"],
"trainable_token_indices":{"embed":[1]},"use_rslora":true})"},
                  {"adapter_model.safetensors", R"({"base_model.model.model.layers.0.q_proj.lora_A.weight":)"
                                                R"({"dtype":"F16","shape":[1,1],"data_offsets":[0,2]}})"
                                                "\n12"}})};
  for (const char* family :
       {R"("llama","rope_scaling":{"type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4})",
        R"("qwen3","rope_parameters":{"rope_type":"yarn","factor":2,"mscale":1},"layer_types":["sliding_attention"])",
        R"("phi3","rope_scaling":{"type":"su","short_factor":[1],"long_factor":[2]},"partial_rotary_factor":0.5)",
        R"("gemma3_text","rope_parameters":{"full_attention":{"rope_type":"linear","factor":2}})",
        R"("mixtral","num_local_experts":4,"quantization_config":{"bnb_4bit_quant_type":"nf4"})",
        R"("deepseek_v3","quantization_config":{"quant_method":"fp8","weight_block_size":[2,2]})",
        R"("nemotron_h","hybrid_override_pattern":"M*-E","n_groups":2,"mamba_num_heads":4,"n_group":2)",
        R"("falcon_h1","mamba_n_heads":2,"time_step_limit":[0,Infinity],"ssm_multipliers":[1,2,3,4,5])",
        R"("gemma4_text","num_kv_shared_layers":0,"per_layer_config":{"0":{"head_dim":4}})",
        R"("gpt_bigcode","n_embd":8,"n_head":2,"n_layer":1)"}) {
    const std::string sizes = R"({"hidden_size":8,"intermediate_size":4,"num_hidden_layers":1,"vocab_size":9,)"
                              R"("num_attention_heads":2,"num_key_value_heads":2,"model_type":)";
    seeds.push_back(with_files({{"config.json", sizes + family + "}"}}));
  }
  return seeds;
}

constexpr std::string_view kWeightsWords =
    R"(null true [] {} "" -1 0, 1e30 1e-46 0.5 1073741823 1099511627776 9223372036854775807 18446744073709551615 F64 I64 )"
    R"(BOOL ../ \u0000 gemma2 granite gpt2 mistral qwen2 "head_dim":2, "rope_theta":1, "sliding_window":1, )"
    R"("pad_token_id":9, .lora_B.weight .lora_embedding_A .modules_to_save.weight .base_layer.bias (?: (?= {2,} .* )"
    R"([a-z] \\1 \\b | +?)";

}  // namespace

Target safetensors(const fs::path& scratch) {
  const auto run = [scratch](std::string_view bytes) {
    const fs::path first =
        put_files(scratch, bytes,
                  {"model.safetensors", "model.safetensors.index.json", "1.safetensors", "2.safetensors", "config.json",
                   "adapter_config.json", "adapter_model.safetensors"},
                  add_header_length)[0];
    if (first.filename() == "config.json") {
      const model::Config config = model::read_config(scratch);
      require(config.attention.heads.size > 0 && std::ssize(config.windows) == config.blocks, "a config has its sizes");
    } else if (formats::holds_adapter(scratch)) {
      use_adapter(formats::read_peft_adapter(scratch));
    } else {
      read_every_tensor(formats::read_model_weights(scratch), bytes.size());
    }
  };
  return {run, weights_seeds(), split(kWeightsWords, " ")};
}

}  // namespace graft::fuzz
