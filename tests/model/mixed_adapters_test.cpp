// A batch may give each run of rows any adapter, packed for serving or not. The base is never modified.
#include <gtest/gtest.h>

#include "model/adapters/new_tokens.h"
#include "model/adapters/packing.h"
#include "model/schedule/schedule.h"
#include "support/models.h"
#include "support/tensors.h"

namespace graft::model {
namespace {

std::vector<Adapter> adapters_of_every_kind(const Decoder& decoder) {
  const std::vector<std::string> attention = {"q_proj", "v_proj", "o_proj"};
  const std::vector<formats::LoraConfig> configs = {
      {.rank = 3},
      {.rank = 2, .dora = true, .targets = attention},
      {.rank = 2, .lora_bias = true, .targets = attention},
      {.rank = 2, .targets = {"embed_tokens", "lm_head"}},
      {.rank = 2, .targets = attention, .modules_to_save = {"norm", "input_layernorm", "k_proj"}},
      {.rank = 2, .targets = attention, .modules_to_save = {"embed_tokens"}},
      {.rank = 2, .targets = attention, .modules_to_save = {"lm_head"}, .ensure_weight_tying = true}};
  std::vector<Adapter> adapters(1);
  for (const formats::LoraConfig& config : configs)
    adapters.push_back(testing::random_adapter(decoder, config, std::to_string(adapters.size())));
  formats::LoraConfig frozen_tables;
  const int64_t size = decoder.config.vocabulary;
  add_tokens(adapters.emplace_back(), decoder, {{5}, size, size + 2}, frozen_tables);
  adapters.back().embedding_rows.values += 1;
  return adapters;
}

TEST(MixedAdapters, EachRunGetsWhatItWouldAlone) {
  const ops::Backend backend;
  const parallel::Group group;
  for (const Json& family : {Json{{"attention_bias", true}}, Json{{"model_type", "qwen3"}, {"num_key_value_heads", 1}},
                             Json{{"model_type", "mixtral"}, {"num_key_value_heads", 2}, {"num_local_experts", 3}}}) {
    const Decoder decoder = testing::random_decoder(testing::tiny_llama(2, family));
    const Schedule schedule{decoder, backend, group};
    const std::vector<Adapter> adapters = adapters_of_every_kind(decoder);
    std::vector<Adapter> packed = adapters;
    for (Adapter& adapter : packed) pack_for_serving(adapter, decoder);

    for (uint64_t seed = 0; seed < 8; ++seed) {
      // The rows get shorter, so that packing keeps their order.
      std::vector<data::Example> examples;
      for (int64_t length = 12; length > 6; --length)
        examples.push_back(testing::make_example(seed + length, length, 2));
      std::vector<Row> rows;
      std::vector<AdapterRun> runs;
      std::vector<Tensor> expected;
      for (const data::Example& example : examples) {
        const uint64_t draw = derive(seed, rows.size());
        const size_t chosen = draw % adapters.size();
        rows.push_back({&example});
        expected.push_back(schedule.logits(make_batches({rows.back()}, {.adapter = &adapters[chosen]})[0])[0]);
        const AdapterRun last = runs.empty() ? AdapterRun() : runs.back();
        runs.push_back({(draw >> 32) % 2 == 0 ? &adapters[chosen] : &packed[chosen],
                        {last.tokens.end(), needed_tokens(example)},
                        {last.outputs.end(), 2}});
      }
      Batch batch = make_batches(rows, {.most_tokens = 100, .shares_prefix = false})[0];
      batch.adapters = runs;
      const std::vector<Tensor> actual = schedule.logits(batch);
      for (size_t i = 0; i < runs.size(); ++i)
        EXPECT_TRUE(testing::is_close(actual[i], expected[i], 1e-4)) << family << ", seed " << seed << ", run " << i;
    }
  }
}

}  // namespace
}  // namespace graft::model
