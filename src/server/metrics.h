// The metrics that /metrics reports, in Prometheus's text format. They have vLLM's names wherever vLLM has one.
#pragma once

#include <prometheus/histogram.h>

#include <map>
#include <mutex>

#include "infer/engine.h"

namespace graft::server {

// The times and token counts of one choice of a request.
struct ChoiceProgress {
  using Time = infer::Replies::Clock::time_point;

  Time arrived;
  Time began;  // When the choice left the queue.
  Time first_token;
  Time last_token;
  int64_t prompt_tokens = 0;
  int64_t tokens = 0;  // The tokens generated so far.
};

// Its methods may be called from several threads.
class Metrics {
 public:
  Metrics();

  // Records a token that was generated at `made`, for a choice that left the queue at `began`, and updates `progress`.
  void count_token(ChoiceProgress& progress, ChoiceProgress::Time began, ChoiceProgress::Time made);
  void count_finished(const ChoiceProgress& progress, infer::Finish finish);
  void count_aborted(int64_t choices);
  void count_refusal(int status);

  std::string report(const std::string& model_name, const infer::Statistics& engine, const infer::Limits& limits) const;

 private:
  mutable std::mutex mutex_;  // It also keeps the metrics in one report consistent with each other.
  prometheus::Histogram time_to_first_token_, inter_token_latency_, request_latency_;
  prometheus::Histogram queue_time_, prefill_time_, decode_time_, inference_time_;
  prometheus::Histogram prompt_tokens_, generated_tokens_;
  int64_t finished_by_stop_ = 0, finished_by_length_ = 0, aborted_ = 0;
  std::map<int, int64_t> errors_by_status_;
};

}  // namespace graft::server
