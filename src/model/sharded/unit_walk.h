// The all-gathers and reduce-scatters of one pass over a fully sharded decoder.
#pragma once

#include "model/sharded/fully_sharded.h"

namespace graft::model {

// Visits a decoder's units in order: the embedding, the stages and the head, and in training the stages and the
// embedding again, in reverse. While one unit computes, the next two are being gathered, and the gradients of the last
// two are being reduce-scattered. Two stages are a block.
//
// All the data-parallel ranks must take the same walks through all their units, even a rank that has nothing to
// compute. If the decoder isn't fully sharded, a walk does nothing.
class UnitWalk {
 public:
  enum class Route { kForward, kForwardAndBackward };

  UnitWalk(const Decoder& decoder, Route route);
  UnitWalk(const UnitWalk&) = delete;
  UnitWalk& operator=(const UnitWalk&) = delete;

  // Leaves the current unit, and returns once the next one's matrices can be used.
  void next();
  // Ends a backward pass. Each shard's gradient then includes all the ranks' terms of this pass.
  void finish();

 private:
  using Flat = FullySharded::Flat;

  // Gives memory to a tensor that has none, and so to all its views, for as long as this object lives.
  class Loan {
   public:
    Loan(const Tensor& borrower, const ops::Backend& backend);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    // It has the borrower's type and size, and stays valid after the loan has ended.
    const Tensor& memory() const { return memory_; }

   private:
    c10::Storage borrower_;
    Tensor memory_;
  };

  struct Gathered {
    std::deque<Loan> loans;
    std::vector<parallel::Group::Wait> waits;
  };

  struct Visit {
    size_t unit;
    bool is_backward = false;
    bool reads_weights = true;
  };

  void leave();
  void start_gather(size_t unit);
  void lend_gradients(size_t unit);
  void start_reduce_scatter(size_t unit);
  void finish_reduce_scatters(size_t left_in_flight);

  std::shared_ptr<const FullySharded> sharded_;
  std::vector<std::vector<const Flat*>> flats_;  // By unit.
  std::vector<Visit> visits_;
  bool head_is_tied_ = false;
  size_t next_ = 0;
  std::map<size_t, Gathered> weights_;
  std::map<const Flat*, Loan> gradients_;
  std::deque<std::vector<parallel::Group::Wait>> reduce_scatters_;  // One entry for each unit, the oldest first.
};

}  // namespace graft::model
