// An input is tune's config, as YAML or by a built-in name, and then each of its overrides.
#include "base/error.h"
#include "frontends/torchtune/config/config.h"
#include "frontends/torchtune/config/recipe.h"
#include "frontends/torchtune/config/yaml.h"
#include "fuzz/target.h"

namespace graft::fuzz {
namespace {

namespace tune = torchtune;

void read_overrides(std::string_view bytes) {
  const std::vector<std::string> parts = split(bytes);
  if (bytes.find('\0', parts[0].size()) != std::string_view::npos) throw InputError("no argument can hold a NUL");
  const std::optional<Json> built_in = tune::built_in_config(parts[0]);
  const Json given = built_in ? *built_in : tune::parse_yaml(parts[0], "config");
  if (!given.is_object()) throw InputError("the config is no mapping");
  const Json config = tune::with_overrides(given, std::span(parts).subspan(1));
  const std::string saved = tune::yaml_text(config);
  Json read_back;
  may_refuse([&] { read_back = tune::parse_yaml(saved, "saved"); });
  require(read_back.is_null() || read_back == config, "a saved config reads back the same");
  tune::resolved(config).dump();
  if (!config.contains("model")) return;
  const bool is_full = parts[0].find("full") != std::string::npos;
  tune::yaml_text(tune::read_recipe(tune::kRecipes[is_full ? 1 : 2], config, {given}).used, tune::KeyOrder::kSorted);
}

std::string with_arguments(std::string config, std::string_view lines) {
  for (const std::string& argument : split(lines, "\n")) config.append(kNextPart).append(argument);
  return config;
}

constexpr std::string_view kOverrideWords =
    R"(${ } ${a} ${.a} ${..a} ${oc.env:GRAFT_UNSET,1} \${ ??? ~ = [0] &x *x <<: !!str !!int |- >+ --- null None yes 0x1F )"
    R"(0b1 017 1_0 1e9 .5 .inf -1 9223372036854775807 [] {} "\x00" "\u2028" _component_ model. dataset. dataset_val. )"
    R"(optimizer. tokenizer. checkpointer. lr_scheduler. loss. metric_logger. profiler. epochs= seed= dtype= device= )"
    R"(batch_size= clip_grad_norm= max_steps_per_epoch= tensor_parallel_dim= betas= split= data_files= column_map= )"
    R"(max_filename lora_rank= lora_attn_modules= new_system_prompt= packed= torchtune.datasets.chat_dataset)";

}  // namespace

Target overrides(const fs::path&) {
  std::vector<std::string> words = split(kOverrideWords, " ");
  words.insert(words.end(), {std::string(kNextPart), ": ", "\n  ", "\n- "});
  return {read_overrides,
          {with_arguments("a: &x {b: 1, c: [2.5e-3, no, ~]}\nd:\n  <<: *x\n  e: ${a.c[0]}/${.b}\nf: 'it''s'\n",
                          "d.b=0x10\n~a.b\ng.h=[1, {i: \"é\"}]"),
           with_arguments("a: b\nb: {c: 1}\n", "c=${${a}.c}"),
           with_arguments("a: {_component_: x.y, k: 1}\nb: ${a}\nt: |\n  one\n  \\${two}\n",
                          "a=z.w\nb.k=${oc.env:GRAFT_UNSET,'2'}"),
           with_arguments("llama3_2/1B_lora_single_device",
                          "model.lora_rank=4\nmodel.lora_attn_modules=[q_proj]\noptimizer.betas=[0.9,0.99]\nepochs=2\n"
                          "dataset=torchtune.datasets.instruct_dataset\ndataset.source=json\ndataset.data_files=a\n"
                          "dataset.column_map={input: q, output: a}\ndataset.split=train[:95%]"),
           with_arguments("llama3_2/3B_full", "tokenizer.max_seq_len=64\nclip_grad_norm=1\ndtype=fp32\nseed=3")},
          words};
}

}  // namespace graft::fuzz
