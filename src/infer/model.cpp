#include "infer/model.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include "model/adapters/loading.h"
#include "model/adapters/packing.h"
#include "model/sharded/fully_sharded.h"
#include "model/weights/placing.h"
#include "ops/collectives.h"
#include "parallel/broadcast.h"

namespace graft::infer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Chunk, adapter, tokens, earlier, length, pages, state, restored_state, saved_state,
                                   scores_all)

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

model::Batch make_batch(const Step& step, const std::map<uint64_t, model::Adapter>& adapters) {
  std::vector<int64_t> ids, positions, row_lengths, rows, table, outputs;
  model::Batch batch;
  for (const Chunk& chunk : step) {
    const model::Adapter* adapter = &adapters.at(chunk.adapter);
    if (batch.adapters.empty() || batch.adapters.back().adapter != adapter)
      batch.adapters.push_back({adapter, {std::ssize(ids)}, {std::ssize(outputs)}});
    batch.adapters.back().tokens.count += std::ssize(chunk.tokens);
    batch.adapters.back().outputs.count += chunk.outputs();
    batch.segments.push_back({std::ssize(ids), std::ssize(chunk.tokens), std::ssize(table), chunk.earlier});
    batch.state_slots.push_back(chunk.state);
    table.insert(table.end(), chunk.pages.begin(), chunk.pages.end());
    ids.insert(ids.end(), chunk.tokens.begin(), chunk.tokens.end());
    row_lengths.resize(ids.size(), chunk.length);
    for (int64_t position = chunk.earlier; positions.size() < ids.size(); ++position) {
      positions.push_back(position);
      rows.push_back(chunk.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
    }
    for (int64_t back = chunk.outputs(); back > 0; --back) outputs.push_back(std::ssize(ids) - back);
  }
  batch.ids = at::tensor(ids);
  batch.positions = at::tensor(positions);
  batch.row_lengths = at::tensor(row_lengths);
  batch.outputs = at::tensor(outputs);
  batch.pages = {at::tensor(rows), at::tensor(table)};
  return batch;
}

}  // namespace

Model::Model(model::Decoder whole, model::Adapter usual, const ops::Backend& backend, const parallel::Group& group,
             const ModelSettings& settings)
    : backend_(backend),
      group_(group),
      settings_(settings),
      whole_(std::move(whole)),
      base_(whole_),
      vocabulary_(whole_.vocabulary_size(usual)) {
  const at::NoGradGuard no_grad;
  model::make_ready(base_, usual, backend, group,
                    {.quantized = settings.nf4,
                     .decodes = true,
                     .streamed = settings.copies_weights,
                     .interleaved = settings.interleaves_weights});
  if (settings.interleaves_weights && group.size() == 1)
    whole_.vocabulary = base_.vocabulary;  // This saves a copy of the head.
  // An adapter that is loaded later is compared with the whole tables, and may need them beside the shards.
  for (const model::Projection* table : whole_.tables()) {
    if (table->weight.values.defined()) formats::read_into_memory({table->weight.values});
  }
  model::pack_for_serving(usual, base_, settings.fully_sharded);
  adapters_.emplace(0, std::move(usual));
}

void Model::use_weights(const model::Decoder& decoder, model::Adapter adapter) {
  const at::NoGradGuard no_grad;
  base_ = decoder;
  adapter = model::gathered(base_.fully_sharded.get(), std::move(adapter));
  vocabulary_ = base_.vocabulary_size(adapter);
  model::make_ready_to_decode(base_);
  adapters_.clear();
  model::pack_for_serving(adapter, base_, /*fully_sharded=*/false);
  adapters_.emplace(0, std::move(adapter));
}

int64_t Model::cached_values(const model::Stage& stage) const {
  return stage.mixer->traits().cached_values / group_.size();
}

int64_t Model::page_bytes() const {
  int64_t values = 0;
  for (const model::Stage& stage : base_.stages) values += cached_values(stage);
  return kPageTokens * values * static_cast<int64_t>(backend_.activations().dtype().itemsize());
}

std::vector<int64_t> Model::state_values() const {
  std::vector<int64_t> values;
  values.reserve(base_.stages.size());
  for (const model::Stage& stage : base_.stages) values.push_back(stage.mixer->traits().state_values / group_.size());
  return values;
}

int64_t Model::state_bytes() const { return c10::sum_integers(state_values()) * static_cast<int64_t>(sizeof(float)); }

void Model::make_cache(int64_t pages, int64_t state_slots) {
  all_states_ = at::empty({state_slots, c10::sum_integers(state_values())}, backend_.activations().dtype(at::kFloat));
  states_ = all_states_.split_with_sizes(state_values(), 1);
  pages_ = pages;
  cache_.clear();
  std::vector<int64_t> sizes;
  sizes.reserve(base_.stages.size());
  for (const model::Stage& stage : base_.stages) sizes.push_back(pages * kPageTokens * cached_values(stage));
  // One large allocation comes straight from the system, so its pages cost nothing until they are used.
  const auto parts = at::empty({c10::sum_integers(sizes)}, backend_.activations()).split_with_sizes(sizes);
  for (size_t i = 0; i < parts.size(); ++i)
    cache_.push_back(parts[i].view({pages * kPageTokens, cached_values(base_.stages[i])}));
}

AdapterVersion Model::check(const std::string& name, const fs::path& folder) const {
  const OneThread alone;
  const AdapterFiles files = read_adapter_files(folder, settings_.adapters);
  return {name, folder, files.fingerprint, whole_.vocabulary_size(model::load_adapter(whole_, files.adapter))};
}

void Model::load(const AdapterVersion& adapter) {
  if (leads()) broadcast({{"load", adapter.fingerprint}, {"folder", adapter.folder.string()}});
  const at::NoGradGuard no_grad;
  std::optional<model::Adapter> loaded;
  std::string cause = "its files have changed";
  try {
    const AdapterFiles files = read_adapter_files(adapter.folder, settings_.adapters);
    if (files.fingerprint == adapter.fingerprint) loaded = model::load_adapter(whole_, files.adapter);
  } catch (const std::runtime_error& error) {
    cause = error.what();
  }
  const bool any_failed = ops::max_over(group_, loaded ? 0 : 1) != 0;
  if (any_failed || !loaded) {
    throw InputError("the adapter '{}' is no longer as it was when it was added ({}); load it again, or restart",
                     adapter.name, cause);
  }
  model::make_ready_beside(*loaded, base_, whole_, backend_, group_);
  model::pack_for_serving(*loaded, base_, settings_.fully_sharded);
  adapters_.emplace(adapter.fingerprint, std::move(*loaded));
}

void Model::unload(uint64_t fingerprint) {
  if (leads()) broadcast({{"unload", fingerprint}});
  adapters_.erase(fingerprint);
}

std::vector<Tensor> Model::logits(const Step& step) {
  if (leads()) broadcast({{"step", nlohmann::json(step)}});
  if (base_.fully_sharded) ops::max_over(base_.fully_sharded->group(), 1);  // See accompany_other_ranks.
  model::Batch batch = make_batch(step, adapters_);
  batch.cache = cache_;
  batch.states = states_;
  batch.upload(backend_);
  for (const Chunk& chunk : step) {
    if (chunk.state >= 0 && chunk.earlier == 0) all_states_[chunk.state].zero_();
    if (chunk.restored_state >= 0) all_states_[chunk.state].copy_(all_states_[chunk.restored_state]);
  }

  std::vector<Tensor> rows;
  for (const Tensor& of_run : model::Schedule{base_, backend_, group_}.logits(batch)) {
    if (of_run.defined() && group_.rank() == 0)
      std::ranges::move(of_run.cpu().to(at::kFloat).contiguous().unbind(), std::back_inserter(rows));
  }
  for (const Chunk& chunk : step) {
    if (chunk.saved_state >= 0) all_states_[chunk.saved_state].copy_(all_states_[chunk.state]);
  }
  return rows;
}

void Model::accompany_other_ranks() const {
  while (base_.fully_sharded && ops::max_over(base_.fully_sharded->group(), 0) != 0)
    model::Schedule{base_, backend_, group_}.logits(model::Batch::idle());
}

Json Model::broadcast(Json order) const { return parallel::broadcast(group_, std::move(order)); }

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
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): rank 0 tells whoever asked.
    }
  }
}

}  // namespace graft::infer
