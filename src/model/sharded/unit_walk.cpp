#include "model/sharded/unit_walk.h"

namespace graft::model {
namespace {

// train/memory/estimate.cpp allows for the buffers that these two imply.
constexpr size_t kUnitsAhead = 2;
constexpr size_t kUnitsBehind = 2;

Tensor own_piece(const Tensor& flat, const parallel::Group& group) {
  return flat.view({group.size(), -1})[group.rank()];
}

}  // namespace

UnitWalk::Loan::Loan(const Tensor& borrower, const ops::Backend& backend)
    : borrower_(borrower.storage()),
      memory_(backend.scratch(static_cast<int64_t>(borrower.nbytes())).view(borrower.scalar_type())) {
  borrower_.set_data_ptr_noswap(at::DataPtr(memory_.data_ptr(), memory_.device()));
}

UnitWalk::Loan::~Loan() { borrower_.set_data_ptr_noswap(at::DataPtr(nullptr, memory_.device())); }

UnitWalk::UnitWalk(const Decoder& decoder, Route route)
    : sharded_(decoder.fully_sharded), head_is_tied_(decoder.vocabulary.is_tied(no_adapter())) {
  if (!sharded_) return;
  const size_t head = head_unit(decoder);
  flats_.resize(head + 1);
  for (const Flat& flat : sharded_->flats()) flats_[flat.unit].push_back(&flat);
  const bool trains = route == Route::kForwardAndBackward;
  for (size_t unit = 0; unit <= head; ++unit) visits_.push_back({unit, trains && unit == head});
  if (!trains) return;
  for (size_t unit = head - 1; unit > kEmbeddingUnit; --unit) visits_.push_back({unit, true});
  // No gradient passes through an embedding, so a frozen one isn't read again.
  visits_.push_back({kEmbeddingUnit, true, std::ranges::any_of(flats_[kEmbeddingUnit], &Flat::trains)});
}

void UnitWalk::next() {
  if (!sharded_) return;
  const Visit& visit = visits_.at(next_);
  std::vector<size_t> wanted;
  for (size_t i = next_; i < std::min(next_ + kUnitsAhead + 1, visits_.size()); ++i) {
    if (visits_[i].reads_weights) wanted.push_back(visits_[i].unit);
  }
  if (head_is_tied_) wanted.push_back(kEmbeddingUnit);  // The table stays from the first visit to the last.
  std::erase_if(weights_, [&](const auto& entry) { return std::ranges::count(wanted, entry.first) == 0; });
  // The gathers are queued first, because they will be needed sooner than the gradients' sums.
  for (const size_t unit : wanted) start_gather(unit);
  leave();
  if (visit.is_backward) {
    lend_gradients(visit.unit);
    if (head_is_tied_) lend_gradients(kEmbeddingUnit);
  }
  if (visit.reads_weights) {
    for (const auto& wait : std::exchange(weights_.at(visit.unit).waits, {})) wait();
  }
  ++next_;
}

void UnitWalk::finish() {
  if (!sharded_) return;
  TORCH_INTERNAL_ASSERT(next_ == visits_.size());
  weights_.clear();
  leave();
  finish_reduce_scatters(0);
}

void UnitWalk::leave() {
  if (next_ == 0 || !visits_[next_ - 1].is_backward) return;
  start_reduce_scatter(visits_[next_ - 1].unit);
  finish_reduce_scatters(kUnitsBehind);
}

void UnitWalk::start_gather(size_t unit) {
  const auto [entry, is_new] = weights_.try_emplace(unit);
  if (!is_new) return;
  const parallel::Group& group = sharded_->group();
  for (const Flat* flat : flats_[unit]) {
    const Tensor& whole = entry->second.loans.emplace_back(flat->whole, sharded_->backend()).memory();
    own_piece(whole, group).copy_(flat->shard);
    entry->second.waits.push_back(group.start_all_gather(whole));
  }
}

void UnitWalk::lend_gradients(size_t unit) {
  for (const Flat* flat : flats_[unit]) {
    if (!flat->trains()) continue;
    const auto [loan, is_new] = gradients_.try_emplace(flat, flat->whole_gradient, sharded_->backend());
    if (is_new) loan->second.memory().zero_();
  }
}

void UnitWalk::start_reduce_scatter(size_t unit) {
  const parallel::Group& group = sharded_->group();
  const auto scratch = [&](int64_t bytes) { return sharded_->backend().scratch(bytes); };
  std::vector<parallel::Group::Wait>& waits = reduce_scatters_.emplace_back();
  for (const Flat* flat : flats_[unit]) {
    if (!flat->trains()) continue;
    const Tensor terms = gradients_.at(flat).memory();
    gradients_.erase(flat);
    waits.push_back(group.start_reduce_scatter(terms, scratch));
    waits.emplace_back([flat, sum = own_piece(terms, group)] { flat->gradient.add_(sum); });
  }
}

void UnitWalk::finish_reduce_scatters(size_t left_in_flight) {
  for (; reduce_scatters_.size() > left_in_flight; reduce_scatters_.pop_front()) {
    for (const auto& wait : reduce_scatters_.front()) wait();
  }
}

}  // namespace graft::model
