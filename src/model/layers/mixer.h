// A mixer is the part of a stage that differs between attention, an MLP and a mixture of experts.
//
// It owns its modules, and says how they are sharded, what it stores for the backward pass, and what it caches for
// decoding. Adapters, quantisation, sharding, the memory plan, merging and serving all work from that, so a new mixer
// needs no change to any of them. tests/model/toy_mixer_test.cpp has a complete one.
#pragma once

#include <memory>

#include "model/layers/linear.h"
#include "model/layers/norm.h"

namespace graft::model {

// A tensor that is neither a linear layer's nor a norm's. It trains only in full fine-tuning.
struct BareParameter {
  std::string name;
  Tensor value;         // f32, unless it is mapped.
  Partition partition;  // If it is sharded, then along its first axis.
  // A large table of which a batch reads only a few rows stays in its file, in the file's type, unless it trains or
  // moves to a GPU.
  bool is_mapped = false;
  // Returns its starting values, for pretraining from scratch. If this is empty, they are drawn like a matrix's.
  std::function<Tensor(int64_t count, uint64_t key)> draw;
  std::shared_ptr<const kernels::RowEncoding> encoding;  // A mapped table may be in one of ggml's types.

  BareParameter starting_at(float start) && {
    draw = [start](int64_t count, uint64_t) { return at::zeros({count}, at::kFloat) + start; };
    return std::move(*this);
  }
  // A mapped table, in the form that an embedding has.
  ops::Weight as_table() const {
    ops::Weight table = ops::Weight::of(value, /*transposed=*/true);
    if (encoding) table.out = table.out / encoding->block_bytes * encoding->block_values;
    table.encoding = encoding;
    return table;
  }
};

// A small tensor of the checkpoint that never trains.
struct Constant {
  std::string name;
  Tensor value;  // f32, on the host.
};

struct Modules {
  std::vector<NormLayer*> norms;
  std::vector<Linear*> linears;
  std::vector<BareParameter*> bare;
  std::vector<const Constant*> constants;

  void append(const Modules& others) {
    norms.insert(norms.end(), others.norms.begin(), others.norms.end());
    linears.insert(linears.end(), others.linears.begin(), others.linears.end());
    bare.insert(bare.end(), others.bare.begin(), others.bare.end());
    constants.insert(constants.end(), others.constants.begin(), others.constants.end());
  }
};

struct MixerTraits {
  // Whether a token's output depends on other tokens. If it doesn't, a last stage computes only the batch's outputs.
  bool mixes_tokens = true;
  // Whether it follows Segment::earlier_begin in training. Otherwise rows share neither a prefix nor a trunk.
  bool reads_shared_tokens = false;
  int64_t cached_values = 0;  // What each token keeps in the cache for decoding, summed over the ranks.
  int64_t state_values = 0;   // What each sequence keeps for decoding, whatever its length, summed over the ranks.
  bool has_output = true;     // Otherwise it only lends to later stages, and its term is zero.
  int64_t heads = 0;          // The tensor-parallel size must divide this number. 0 means that any size will do.
};

// Activation memory on one rank, in values for each token.
struct MixerMemory {
  int64_t stored = 0;   // These are kept from the forward pass until the backward pass.
  int64_t working = 0;  // These exist only during the mixer's own backward pass.
  int64_t lent = 0;     // These are what it lends and their gradient, which are kept even if the stage is recomputed.
  int64_t working_for_batch = 0;  // These are like `working`, but are for the whole batch, whatever its size.
};

// Lets a schedule overlap its all-reduces with a mixer's first and last linear layers. It must last until the backward
// pass.
struct StageOverlap {
  ops::LinearOverlap in, out;
};

struct MixerCall {
  const Pass& pass;
  const std::string& stage_name;  // No other stage of the decoder has it.
  Tensor cache, states;           // The stage's own, when decoding: see Batch.
  const StageOverlap& overlap;

  // Describes the batch to a recurrent operation that keeps its state in these columns of `states`.
  ops::Recurrence recurrence(ops::Range columns) const {
    return {pass.batch.segments, pass.is_decoding() ? states.narrow(1, columns.first, columns.count) : Tensor(),
            pass.batch.state_slots};
  }
};

class Mixer {
 public:
  virtual ~Mixer() = default;

  // Stored fingerprints of models depend on the order of the modules.
  virtual Modules modules() = 0;
  virtual MixerTraits traits() const = 0;
  virtual MixerMemory memory(const Adapter& adapter, int64_t ranks) const = 0;

  // Takes the normalised residual stream, [rows, hidden], and returns this rank's term of the output.
  virtual Tensor partial(const MixerCall& call, const ops::Activation& x) const = 0;
  // Takes the all-reduced terms, and does what must happen only once, such as adding the last bias.
  virtual ops::Activation finish(const Pass& /*pass*/, const Tensor& sum) const { return sum; }
};

// Holds any mixer as a value. A copy has modules of its own, which share their tensors with the original's.
class AnyMixer {
 public:
  template <std::derived_from<Mixer> Concrete>
  AnyMixer(Concrete mixer)
      : mixer_(std::make_unique<Concrete>(std::move(mixer))), copy_([](const Mixer& other) -> std::unique_ptr<Mixer> {
          return std::make_unique<Concrete>(static_cast<const Concrete&>(other));
        }) {}
  AnyMixer(const AnyMixer& other) : mixer_(other.copy_(*other.mixer_)), copy_(other.copy_) {}
  AnyMixer(AnyMixer&&) noexcept = default;
  AnyMixer& operator=(AnyMixer other) noexcept {
    std::swap(mixer_, other.mixer_);
    std::swap(copy_, other.copy_);
    return *this;
  }

  Mixer* operator->() { return mixer_.get(); }
  const Mixer* operator->() const { return mixer_.get(); }
  std::vector<const Linear*> linears() const {
    const Modules modules = mixer_->modules();
    return {modules.linears.begin(), modules.linears.end()};
  }
  std::vector<const BareParameter*> bare() const {
    const Modules modules = mixer_->modules();
    return {modules.bare.begin(), modules.bare.end()};
  }
  std::vector<const NormLayer*> norms() const {
    const Modules modules = mixer_->modules();
    return {modules.norms.begin(), modules.norms.end()};
  }

 private:
  std::unique_ptr<Mixer> mixer_;
  std::unique_ptr<Mixer> (*copy_)(const Mixer&);
};

}  // namespace graft::model
