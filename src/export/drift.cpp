#include "export/drift.h"

#include "base/random.h"
#include "model/loading.h"
#include "model/schedule.h"
#include "text/tokenizer/load.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::exporting {
namespace {

constexpr int64_t kMostTokens = 32;
constexpr const char* kText =
    "A gardener cuts a shoot from one tree and binds it to the stock of another. By the third spring, 12 of the 15 "
    "grafts bear fruit. Why did the others fail?";

// Lets go of each weight after its product, so that the two models never become resident.
class StreamingBackend final : public ops::Backend {
 public:
  Tensor linear(const ops::Activation& x, const std::vector<ops::LinearPart>& parts) const override {
    Tensor product = Backend::linear(x, parts);
    for (const ops::LinearPart& part : parts) formats::release_pages(part.weight.values);
    return product;
  }
};

// The text, or random tokens if there is no tokenizer.
data::Example sample(const Source& source) {
  const model::Config& config = source.decoder.config;
  data::Example example;
  if (text::has_tokenizer(source.text_folder))
    example.ids = text::Tokenizer::load(source.text_folder).encode(kText, text::Tokenizer::Specials::kAutomatic).ids;
  std::erase_if(example.ids, [&](int32_t id) { return id >= config.vocabulary; });
  const int64_t count = std::min(kMostTokens, config.max_positions) + 1;  // The last is only a target.
  while (example.size() < count) example.ids.push_back(static_cast<int32_t>(mix64(example.size()) % config.vocabulary));
  example.ids.resize(count);
  example.labels = example.ids;
  example.labels[0] = data::kIgnored;
  return example;
}

Tensor logits_of(const model::Decoder& decoder, const data::Example& example) {
  const StreamingBackend backend;
  const parallel::Group group;
  const model::Batch batch = model::make_batches({{&example}}, decoder.packing(example.size(), /*training=*/false))[0];
  return model::Schedule{decoder, backend, group}.logits(batch);
}

}  // namespace

Drift measure_drift(const Source& source, const fs::path& folder) {
  const data::Example example = sample(source);
  const Tensor before = logits_of(source.decoder, example);
  model::Decoder exported = model::load_decoder(folder);
  exported.refresh(StreamingBackend());
  const Tensor after = logits_of(exported, example);
  const Tensor difference = (after - before).abs();
  return {.tokens = before.size(0),
          .changed_tokens = (after.argmax(1) != before.argmax(1)).sum().item<int64_t>(),
          .largest = difference.max().item<double>(),
          .mean = difference.mean().item<double>()};
}

}  // namespace graft::exporting
