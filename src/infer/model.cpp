#include "infer/model.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include "model/adapter_loading.h"
#include "model/loading.h"
#include "model/placing.h"

namespace graft::infer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Chunk, adapter, tokens, earlier, length, pages)

namespace {

using kernels::kPageTokens;

// While it lives, this thread starts no OpenMP team of its own beside the one that runs the model.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread() { omp_set_num_threads(before_); }

 private:
  int before_ = at::get_num_threads();
};

model::Batch make_batch(const Step& step) {
  std::vector<int64_t> ids, positions, row_lengths, rows, table, outputs;
  model::Batch batch;
  for (const Chunk& chunk : step) {
    batch.segments.push_back({std::ssize(ids), std::ssize(chunk.tokens), std::ssize(table), chunk.earlier});
    table.insert(table.end(), chunk.pages.begin(), chunk.pages.end());
    ids.insert(ids.end(), chunk.tokens.begin(), chunk.tokens.end());
    row_lengths.resize(ids.size(), chunk.length);
    for (int64_t position = chunk.earlier; positions.size() < ids.size(); ++position) {
      positions.push_back(position);
      rows.push_back(chunk.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
    }
    if (chunk.predicts()) outputs.push_back(std::ssize(ids) - 1);
  }
  batch.ids = at::tensor(ids);
  batch.positions = at::tensor(positions);
  batch.row_lengths = at::tensor(row_lengths);
  batch.outputs = at::tensor(outputs);
  batch.pages = {at::tensor(rows), at::tensor(table)};
  return batch;
}

}  // namespace

Model::Model(model::Decoder whole, const ops::Backend& backend, const parallel::Group& group,
             const ModelSettings& settings)
    : backend_(backend), group_(group), settings_(settings), whole_(std::move(whole)), base_(whole_) {
  const at::NoGradGuard no_grad;
  model::make_ready(base_, backend, group,
                    {.quantized = settings.nf4, .decodes = true, .streamed = settings.copies_weights});
  // An adapter that is loaded later is compared with the whole tables, and may need them beside the shards.
  for (const model::Projection* table : whole_.tables()) formats::read_into_memory({table->weight.values});
  overlays_.emplace(0, model::take_overlay(base_));
}

int64_t Model::page_bytes() const {
  const auto value_bytes = static_cast<int64_t>(backend_.activations().dtype().itemsize());
  return kPageTokens * base_.config.blocks * 2 * base_.config.heads.key_width() * value_bytes;
}

void Model::make_cache(int64_t pages) {
  pages_ = pages;
  const model::Config& config = base_.config;
  cache_ =
      at::empty({config.blocks, pages * kPageTokens, 2 * config.heads.key_width()}, backend_.activations()).unbind();
}

model::Decoder Model::adapt(const formats::PeftAdapter& adapter) const {
  model::Decoder adapted = whole_;
  model::load_adapter(adapted, adapter);
  return adapted;
}

AdapterVersion Model::check(const std::string& name, const fs::path& folder) const {
  const OneThread alone;
  const AdapterFiles files = read_adapter_files(folder, settings_.adapters);
  return {name, folder, files.fingerprint, adapt(files.adapter).config.vocabulary};
}

void Model::load(const AdapterVersion& adapter) {
  if (leads()) broadcast({{"load", adapter.fingerprint}, {"folder", adapter.folder.string()}});
  const at::NoGradGuard no_grad;
  std::optional<model::Decoder> adapted;
  std::string cause = "its files have changed";
  try {
    const AdapterFiles files = read_adapter_files(adapter.folder, settings_.adapters);
    if (files.fingerprint == adapter.fingerprint) adapted = adapt(files.adapter);
  } catch (const std::runtime_error& error) {
    cause = error.what();
  }
  const Tensor failed = at::tensor(int64_t{adapted ? 0 : 1});
  group_.all_reduce_max(failed);
  if (!adapted || failed.item<int64_t>() != 0) {
    throw InputError("the adapter '{}' is no longer as it was when it was added ({}); load it again, or restart",
                     adapter.name, cause);
  }
  model::make_ready_beside(*adapted, base_, backend_, group_);
  overlays_.emplace(adapter.fingerprint,
                    model::make_overlay(std::move(*adapted), base_, group_, settings_.fully_sharded));
}

void Model::unload(uint64_t fingerprint) {
  if (leads()) broadcast({{"unload", fingerprint}});
  overlays_.erase(fingerprint);
}

std::vector<Tensor> Model::logits(const Step& step) {
  if (leads()) broadcast({{"step", nlohmann::json(step)}});
  std::vector<model::MixedSchedule::Run> runs;
  for (const Chunk& chunk : step) {
    const model::Overlay* overlay = &overlays_.at(chunk.adapter);
    if (runs.empty()) runs.push_back({overlay});
    if (runs.back().overlay != overlay)
      runs.push_back({overlay, {runs.back().tokens.end()}, {runs.back().outputs.end()}});
    runs.back().tokens.count += std::ssize(chunk.tokens);
    runs.back().outputs.count += chunk.predicts() ? 1 : 0;
  }
  model::Batch batch = make_batch(step);
  batch.cache = cache_;
  batch.upload(backend_);

  const model::MixedSchedule schedule{base_, backend_, group_, settings_.fully_sharded};
  std::vector<Tensor> rows;
  for (const Tensor& of_run : schedule.logits(batch, runs)) {
    if (of_run.defined() && group_.rank() == 0)
      std::ranges::move(of_run.cpu().to(at::kFloat).contiguous().unbind(), std::back_inserter(rows));
  }
  return rows;
}

// As sums, to which the other ranks add zeros: first of the size, then of the bytes.
Json Model::broadcast(const Json& order) const {
  std::vector<uint8_t> bytes = leads() ? Json::to_cbor(order) : std::vector<uint8_t>();
  const Tensor size = at::tensor(std::ssize(bytes));
  group_.all_reduce(size);
  bytes.resize(size.item<int64_t>());
  group_.all_reduce(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte));
  return leads() ? Json() : Json::from_cbor(bytes);
}

void Model::keep_followers() const {
  if (leads()) broadcast(Json::object());
}

void Model::dismiss_followers() const {
  if (leads()) broadcast(Json());
}

void Model::follow() {
  for (Json order = broadcast({}); !order.is_null(); order = broadcast({})) {
    if (order.contains("step")) logits(nlohmann::json(order["step"]).get<Step>());
    if (order.contains("unload")) unload(order["unload"].get<uint64_t>());
    if (!order.contains("load")) continue;
    try {
      load({.folder = order["folder"].get<std::string>(), .fingerprint = order["load"].get<uint64_t>()});
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the first rank tells whoever asked.
    }
  }
}

}  // namespace graft::infer
