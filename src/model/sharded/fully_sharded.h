// Fully sharded data parallelism: each data-parallel rank keeps an equal part of every matrix.
//
// A decoder is divided into units: its embedding, each stage, and its head. A unit's matrices are laid end to end in a
// few flat buffers, and a rank keeps one piece of each. The decoder's tensors become views of those buffers, which keep
// their shapes but have memory only while a UnitWalk has gathered them. So layers and kernels need not know of any of
// this. Vectors, such as norms and biases, are a thousandth of a model, and every rank keeps them whole.
#pragma once

#include <deque>
#include <map>

#include "model/layers/decoder.h"

namespace graft::model {

// Units are numbered in the order of the forward pass.
inline constexpr size_t kEmbeddingUnit = 0;
inline size_t unit_of_stage(size_t stage) { return stage + 1; }
inline size_t head_unit(const Decoder& decoder) { return decoder.stages.size() + 1; }

// The modules of a unit. The final norm and the stages' own norms are in none.
struct Unit {
  Unit(Decoder& decoder, size_t index);
  bool has_tables() const { return of_mixer.linears.empty(); }  // Its projections are embeddings, or the head.

  std::vector<Projection*> projections;
  Modules of_mixer;  // It is empty for the embedding and the head.
};

class FullySharded {
 public:
  // Matrices of one unit that are gathered together. Frozen ones are laid out as bytes, so they can have any encoding.
  struct Flat {
    size_t unit = 0;
    Tensor whole;  // It has no memory between uses, and neither has its gradient.
    Tensor shard;  // This rank's piece of it: f32 if it trains, and otherwise bytes.
    // These are defined only if it trains. `gradient` is this rank's piece, and the optimiser provides it.
    Tensor whole_gradient, gradient;
    bool is_tensor_parallel = false;  // Its matrices are themselves shards: see Split.
    bool has_partial_gradient = false;

    bool trains() const { return whole_gradient.defined(); }
  };

  // The values of a matrix that this rank keeps. They are its flat buffer's elements, so bytes if it is frozen.
  struct OwnPart {
    const Flat* flat = nullptr;
    int64_t first_in_shard = 0;
    int64_t first_in_matrix = 0;
    int64_t count = 0;

    Tensor of_shard() const { return flat->shard.narrow(0, first_in_shard, count); }
    // `matrix` is whole, and has the type of the shard if it trains.
    Tensor of_matrix(const Tensor& matrix) const;
  };

  // The backend and the group must outlive it.
  FullySharded(const ops::Backend& backend, const parallel::Group& data) : backend_(backend), data_(data) {}

  const ops::Backend& backend() const { return backend_; }
  const parallel::Group& group() const { return data_; }
  std::deque<Flat>& flats() { return flats_; }
  const std::deque<Flat>& flats() const { return flats_; }

  // These keep this rank's part of each matrix, and replace the matrix with a view of a flat buffer. Trained ones are
  // kept in f32, and gathered in `gathered_type`.
  void add_frozen(size_t unit, const std::vector<Tensor*>& matrices);
  void add_trained(size_t unit, const std::vector<Parameter>& matrices, at::ScalarType gathered_type = at::kFloat);

  // Returns nothing for a tensor that isn't sharded.
  std::optional<OwnPart> own_part(const Tensor& matrix) const;

 private:
  Flat& add(size_t unit, const std::vector<Tensor*>& matrices, at::ScalarType kept_type, at::ScalarType gathered_type);

  const ops::Backend& backend_;
  const parallel::Group& data_;
  std::deque<Flat> flats_;
  std::map<const c10::StorageImpl*, const Flat*> by_storage_;
};

// Shards the matrices that an adapter has in place of the base's, and that don't train.
void shard_frozen_matrices(Decoder& decoder, Adapter& adapter);
// Shards those of an adapter's trained parameters that are matrices, if the decoder is fully sharded.
void shard_trained_matrices(const Decoder& decoder, Adapter& adapter, const std::vector<Parameter>& parameters);

// These return their argument with values of its own in place of any that are sharded. All the data-parallel ranks must
// call them alike. `sharded` may be null, as Decoder::fully_sharded is when every rank has the whole model.
Tensor gathered(const FullySharded* sharded, const Tensor& tensor);
ops::Weight gathered(const FullySharded* sharded, ops::Weight weight);
Adapter gathered(const FullySharded* sharded, Adapter adapter);

// Copies `values` to a trained tensor, or the part of them that this rank keeps.
void assign(const FullySharded* sharded, const Tensor& tensor, const Tensor& values);

}  // namespace graft::model
