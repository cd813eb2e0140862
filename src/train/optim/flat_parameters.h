// The trained parameters, in the flat layout that the optimiser and the all-reduces use.
#pragma once

#include "formats/safetensors.h"
#include "model/sharded/fully_sharded.h"

namespace graft::train {

// This rank's trained parameters and their gradients, as views of two flat f32 buffers. Of a fully sharded
// matrix, the buffers hold only this rank's part.
class FlatParameters {
 public:
  FlatParameters(std::vector<model::Parameter> parameters, const ops::Backend& backend, parallel::Groups groups,
                 std::shared_ptr<model::FullySharded> sharded = {});

  // Each buffer's size is a multiple of the number of data-parallel ranks.
  const Tensor& weights() const { return weights_; }
  const Tensor& gradients() const { return gradients_; }
  int64_t decaying_values() const { return decaying_values_; }  // These come first in a buffer.
  int64_t size() const;  // The values of all the parameters, before any full sharding.

  // Starts the data-parallel all-reduces of the buckets of gradients that lie in `block` and later blocks.
  void start_all_reduces(int64_t block);
  // All-reduces the other buckets, and then the partial gradients over the tensor-parallel ranks. The gradients are
  // then the whole step's.
  void finish_all_reduces();

  // These two measure the whole model, and all ranks must call them. Each returns a double [1], on the device.
  Tensor norm(const Tensor& flat) const;
  Tensor zeros(const Tensor& flat) const;

  // Returns a buffer's values under `prefix` + each parameter's name, as whole tensors: a form that depends neither on
  // the buffers' layout nor on the ranks'. `flat` is a whole buffer, or this data-parallel rank's equal part of one.
  // All ranks must compute the same tensors in the same order.
  std::vector<formats::PlannedTensor> by_name(const Tensor& flat, const std::string& prefix = "") const;
  // The reverse of by_name. `saved` are the tensors of the file at `place`.
  void fill(const Tensor& flat, formats::NamedTensors saved, const fs::path& place,
            const std::string& prefix = "") const;

 private:
  // Adjacent parameters that are all-reduced together.
  struct Bucket {
    int64_t begin, end;
    int64_t block;  // The first block that has a parameter in it.
    bool is_tensor_parallel, has_partial_gradient;
    int64_t padding = 0;  // How many of its values belong to no parameter. They stay zero.
  };

  // Where the buffers hold a parameter's values, from its value `first` on.
  struct Place {
    int64_t begin = 0, end = 0;
    int64_t first = 0;
    bool is_fully_sharded = false;
  };

  int64_t lay_out_shards();
  int64_t lay_out_whole_parameters(int64_t offset);
  void move_into_buffers(int64_t size);

  template <class Measure>
  Tensor total(const Tensor& flat, const Measure& measure) const;
  std::pair<Tensor, Tensor> common_values(const Tensor& flat, size_t index, const Tensor& parameter) const;

  const ops::Backend& backend_;
  parallel::Groups groups_;
  std::vector<model::Parameter> parameters_;
  std::shared_ptr<model::FullySharded> sharded_;
  std::vector<Place> places_;  // One for each parameter.
  int64_t decaying_values_ = 0;
  Tensor weights_, gradients_;
  std::vector<Bucket> buckets_;  // In the order in which the backward pass completes them.
  std::vector<Bucket> shards_;   // One for each of the trained flat buffers that are fully sharded.
  std::vector<parallel::Group::Wait> waits_;
};

}  // namespace graft::train
