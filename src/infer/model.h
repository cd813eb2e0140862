// This rank's shard of a base, of the adapters that are loaded beside it, and of the cache.
#pragma once

#include "infer/adapter_files.h"
#include "infer/request.h"
#include "infer/step.h"
#include "model/schedule/schedule.h"

namespace graft::infer {

struct ModelSettings {
  bool nf4 = false;
  bool fully_sharded = false;
  AdapterLimits adapters;
  bool copies_weights = false;       // Copying them to huge pages makes the start slower, and steps on a CPU faster.
  bool interleaves_weights = false;  // See WeightUse::interleaved.
};

// All ranks make one, and give it a cache. Rank 0 then drives it, and the others `follow`.
class Model {
 public:
  // Requests that name no adapter get `usual`. Other adapters can be loaded only if it is empty.
  Model(model::Decoder whole, model::Adapter usual, const ops::Backend& backend, const parallel::Group& group,
        const ModelSettings& settings = {});

  // A model that samples from one that is being trained. Call `use_weights` before each use.
  Model(const ops::Backend& backend, const parallel::Group& group) : backend_(backend), group_(group) {}
  // Takes this rank's shards, which are ready on the device already. The base's tensors are shared, not copied.
  void use_weights(const model::Decoder& decoder, model::Adapter adapter);

  const model::Config& config() const { return base_.config; }
  int64_t vocabulary() const { return vocabulary_; }  // For requests that name no adapter.
  int64_t page_bytes() const;
  int64_t pages() const { return pages_; }
  int64_t state_bytes() const;  // What each sequence keeps, whatever its length. It is 0 unless the model is recurrent.
  int64_t state_slots() const { return state_bytes() > 0 ? all_states_.size(0) : 0; }
  void make_cache(int64_t pages, int64_t state_slots = 0);

  // Reads an adapter, and throws an InputError unless it can be served. Any thread may call this one.
  AdapterVersion check(const std::string& name, const fs::path& folder) const;
  // Throws an InputError if its files have changed since they were checked.
  void load(const AdapterVersion& adapter);
  void unload(uint64_t fingerprint);
  // Returns f32 [vocabulary] on the host, for each output of each chunk.
  std::vector<Tensor> logits(const Step& step);

  // Fully sharded ranks gather the weights together in every step. So one that has no more steps to take calls this,
  // which returns when none has.
  void accompany_other_ranks() const;

  // A rank can't wait in a collective for ever, so an idle rank 0 calls this now and then.
  void keep_followers() const;
  void dismiss_followers() const;
  void follow();

 private:
  bool leads() const { return group_.size() > 1 && group_.rank() == 0; }
  Json broadcast(Json order) const;
  std::vector<int64_t> state_values() const;
  int64_t cached_values(const model::Stage& stage) const;

  const ops::Backend& backend_;
  const parallel::Group& group_;
  ModelSettings settings_;
  model::Decoder whole_;  // The base as its files have it. Adapters are read against it, which touches few pages.
  model::Decoder base_;
  int64_t vocabulary_ = 0;
  std::map<uint64_t, model::Adapter> adapters_;  // By fingerprint. The usual one has 0.
  int64_t pages_ = 0;
  std::vector<Tensor> cache_;              // One for each stage: see Batch::cache.
  Tensor all_states_ = at::empty({0, 0});  // f32 [slots, the values of all the stages]
  std::vector<Tensor> states_;             // Each stage's columns of it.
};

}  // namespace graft::infer
