// Tiny random models, adapters and rows, for tests of the engine.
#pragma once

#include "base/random.h"
#include "model/adapters/dora.h"
#include "model/adapters/starting.h"
#include "model/random_matrices.h"
#include "model/weights/loading.h"

namespace graft::testing {

inline constexpr int64_t kTinyVocabulary = 50;

inline model::Config tiny_llama(int64_t blocks, const Json& changes = Json::object()) {
  Json config = {{"model_type", "llama"},      {"vocab_size", kTinyVocabulary}, {"hidden_size", 16},
                 {"intermediate_size", 16},    {"num_hidden_layers", blocks},   {"num_attention_heads", 2},
                 {"tie_word_embeddings", true}};
  config.update(changes);
  return model::read_config(Settings(config, "config.json"));
}

// The values depend only on the tensor's shape and on `name`.
inline Tensor random_like(const Tensor& tensor, const std::string& name, double deviation) {
  return model::normal_matrix(1, tensor.numel(), derive(0, name)).view(tensor.sizes()) * deviation;
}

// The weights are large enough for any wrong mathematics to show.
inline model::Decoder random_decoder(model::Config config) {
  model::Decoder decoder = model::load_decoder(model::blank_model(std::move(config)));
  for (const model::Parameter& each : decoder.parameters())
    *each.tensor = (*each.tensor + random_like(*each.tensor, each.name, 0.3)).contiguous();
  return decoder;
}

// An adapter that is already some way from its start. Each `name` gives another.
inline model::Adapter random_adapter(const model::Decoder& decoder, formats::LoraConfig config,
                                     const std::string& name = "") {
  model::Adapter adapter = model::start_adapter(decoder, config, derive(0, name));
  for (auto& [module, low_rank] : adapter.low_ranks) {
    for (Tensor* tensor : {&low_rank.a, &low_rank.b, &low_rank.bias}) {
      if (tensor->defined()) *tensor = *tensor + random_like(*tensor, name + module, 0.05);
    }
  }
  for (auto& [parameter, own] : adapter.replacements)
    own.value = own.value + random_like(own.value, name + parameter, 0.1);
  model::refresh_dora(adapter, decoder, ops::Backend());
  return adapter;
}

// All such rows open with the same four tokens. The last `answer` tokens are trained.
inline data::Example make_example(uint64_t key, int64_t length, int64_t answer) {
  data::Example example;
  for (int64_t i = 0; i < length; ++i) {
    example.ids.push_back(static_cast<int32_t>(derive(i < 4 ? 0 : key, i) % kTinyVocabulary));
    example.labels.push_back(i >= length - answer ? example.ids.back() : data::kIgnored);
  }
  return example;
}

}  // namespace graft::testing
