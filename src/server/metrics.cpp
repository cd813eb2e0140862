#include "server/metrics.h"

#include <fmt/ranges.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <ctime>

#include "text/detokenizer.h"

namespace graft::server {
namespace {

using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// Returns the bucket bounds 1, 2, 5, 10, 20, 50 and so on, from 10^least_power to 10^most_power.
std::vector<double> one_two_five_buckets(int least_power, int most_power) {
  std::vector<double> bounds;
  for (int power = least_power; power <= most_power; ++power) {
    for (const int digit : {1, 2, 5}) {
      // Parsing gives the double that prints as 0.005, where multiplying may not.
      if (digit == 1 || power < most_power) bounds.push_back(std::stod(fmt::format("{}e{}", digit, power)));
    }
  }
  return bounds;
}

std::vector<double> second_buckets() { return one_two_five_buckets(-3, 3); }
std::vector<double> token_buckets() { return one_two_five_buckets(0, 5); }

double seconds(ChoiceProgress::Time from, ChoiceProgress::Time to) {
  return std::chrono::duration<double>(to - from).count();
}

// prometheus-cpp writes a whole bucket bound as le="1", and vLLM's Python client writes le="1.0". Prometheus 2 compares
// labels as text, so a query that was written for vLLM needs the second form.
std::string with_decimal_bounds(std::string text) {
  constexpr std::string_view kLabel = "\",le=\"";  // No label's value holds this, because its quotes would be escaped.
  for (size_t at = text.find(kLabel); at != std::string::npos; at = text.find(kLabel, at)) {
    at = text.find_first_not_of("0123456789", at + kLabel.size());
    if (text[at] == '"') text.insert(at, ".0");
  }
  return text;
}

// Collects the metrics of one scrape, and gives each sample the labels that vLLM gives all of its own.
class Report {
 public:
  explicit Report(const std::string& model_name) : common_labels_{{"model_name", model_name}, {"engine", "0"}} {}

  void add_family(std::string name, MetricType type, std::string help) {
    families_.push_back({.name = std::move(name), .help = std::move(help), .type = type});
  }
  // Adds a sample to the last family, which is a counter or a gauge.
  void add_sample(double value, const Labels& labels = {}) {
    add_metric({.counter = {value}, .gauge = {value}}, labels);
  }

  void gauge(std::string name, double value, std::string help) {
    add_family(std::move(name), MetricType::Gauge, std::move(help));
    add_sample(value);
  }
  void counter(std::string name, int64_t value, std::string help) {
    add_family(std::move(name), MetricType::Counter, std::move(help));
    add_sample(value);
  }
  void histogram(std::string name, const prometheus::Histogram& values, std::string help) {
    add_family(std::move(name), MetricType::Histogram, std::move(help));
    add_metric(values.Collect(), {});
  }

  std::string serialize() const { return with_decimal_bounds(prometheus::TextSerializer().Serialize(families_)); }

 private:
  void add_metric(prometheus::ClientMetric metric, const Labels& labels) {
    metric.label = common_labels_;
    metric.label.insert(metric.label.end(), labels.begin(), labels.end());
    // A model's name may come from a path, and Prometheus rejects a scrape that is not UTF-8.
    for (auto& label : metric.label) label.value = text::with_valid_utf8(std::move(label.value));
    families_.back().metric.push_back(std::move(metric));
  }

  Labels common_labels_;
  std::vector<prometheus::MetricFamily> families_;
};

void report_models_per_step(Report& report, const infer::Statistics& engine) {
  const std::vector<double> bounds = {1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128};
  std::vector<double> steps_in_bucket(bounds.size() + 1);
  double total_models = 0;
  for (const auto& [models, steps] : engine.steps_by_models) {
    steps_in_bucket[std::ranges::lower_bound(bounds, models) - bounds.begin()] += steps;
    total_models += models * steps;
  }
  prometheus::Histogram histogram(bounds);
  histogram.ObserveMultiple(steps_in_bucket, total_models);
  report.histogram("graft:models_per_step", histogram, "Different models in a batch; the base is one.");
}

void report_engine(Report& report, const infer::Statistics& engine, const infer::Limits& limits) {
  report.gauge("vllm:num_requests_running", engine.running, "Sequences in the batch.");
  report.gauge("vllm:num_requests_waiting", engine.waiting, "Sequences in the queue.");
  report.gauge("vllm:kv_cache_usage_perc", engine.cache_usage, "The share of the cache that sequences hold, 0 to 1.");
  report.add_family("vllm:lora_requests_info", MetricType::Gauge, "The adapters in use. The value is the time.");
  const auto joined = [](const std::set<std::string>& names) { return fmt::to_string(fmt::join(names, ",")); };
  report.add_sample(std::time(nullptr), {{"max_lora", fmt::to_string(limits.batch_adapters)},
                                         {"running_lora_adapters", joined(engine.running_adapters)},
                                         {"waiting_lora_adapters", joined(engine.waiting_adapters)}});
  report.counter("vllm:prompt_tokens_total", engine.prompt_tokens, "Prompt tokens.");
  report.counter("vllm:generation_tokens_total", engine.generated_tokens, "Generated tokens.");
  report.counter("vllm:prefix_cache_queries_total", engine.prompt_tokens, "Prompt tokens sought in the cache.");
  report.counter("vllm:prefix_cache_hits_total", engine.cached_prompt_tokens, "Prompt tokens found in the cache.");
  report.counter("vllm:num_preemptions_total", engine.preemptions,
                 "Sequences put back in the queue for lack of cache.");
  report.gauge("graft:adapters_loaded", engine.loaded_adapters, "Adapters whose weights are in memory.");
  report.counter("graft:adapter_loads_total", engine.adapter_loads, "Adapters read into memory.");
  report.counter("graft:adapter_evictions_total", engine.adapter_evictions, "Adapters dropped to make room.");
  report.counter("graft:steps_total", engine.steps, "Batches run.");
  report_models_per_step(report, engine);
}

}  // namespace

Metrics::Metrics()
    : time_to_first_token_(second_buckets()),
      inter_token_latency_(second_buckets()),
      request_latency_(second_buckets()),
      queue_time_(second_buckets()),
      prefill_time_(second_buckets()),
      decode_time_(second_buckets()),
      inference_time_(second_buckets()),
      prompt_tokens_(token_buckets()),
      generated_tokens_(token_buckets()) {}

void Metrics::count_token(ChoiceProgress& progress, ChoiceProgress::Time began, ChoiceProgress::Time made) {
  const std::lock_guard lock(mutex_);
  if (progress.tokens++ == 0) {
    progress.began = began;
    progress.first_token = made;
    time_to_first_token_.Observe(seconds(progress.arrived, made));
  } else {
    inter_token_latency_.Observe(seconds(progress.last_token, made));
  }
  progress.last_token = made;
}

void Metrics::count_finished(const ChoiceProgress& progress, infer::Finish finish) {
  const std::lock_guard lock(mutex_);
  ++(finish == infer::Finish::kStop ? finished_by_stop_ : finished_by_length_);
  request_latency_.Observe(seconds(progress.arrived, progress.last_token));
  queue_time_.Observe(seconds(progress.arrived, progress.began));
  prefill_time_.Observe(seconds(progress.began, progress.first_token));
  decode_time_.Observe(seconds(progress.first_token, progress.last_token));
  inference_time_.Observe(seconds(progress.began, progress.last_token));
  prompt_tokens_.Observe(progress.prompt_tokens);
  generated_tokens_.Observe(progress.tokens);
}

void Metrics::count_aborted(int64_t choices) {
  const std::lock_guard lock(mutex_);
  aborted_ += choices;
}

void Metrics::count_refusal(int status) {
  const std::lock_guard lock(mutex_);
  ++errors_by_status_[status];
}

std::string Metrics::report(const std::string& model_name, const infer::Statistics& engine,
                            const infer::Limits& limits) const {
  Report report(model_name);
  report_engine(report, engine, limits);
  const std::lock_guard lock(mutex_);
  report.add_family("vllm:request_success_total", MetricType::Counter, "Choices that ended.");
  report.add_sample(finished_by_stop_, {{"finished_reason", "stop"}});
  report.add_sample(finished_by_length_, {{"finished_reason", "length"}});
  report.add_sample(aborted_, {{"finished_reason", "abort"}});
  report.add_family("graft:request_errors_total", MetricType::Counter, "Requests that were answered with an error.");
  for (const auto& [status, count] : errors_by_status_) report.add_sample(count, {{"status", fmt::to_string(status)}});
  report.histogram("vllm:time_to_first_token_seconds", time_to_first_token_, "From arrival to the first token.");
  report.histogram("vllm:inter_token_latency_seconds", inter_token_latency_, "From one token to the next.");
  report.histogram("vllm:time_per_output_token_seconds", inter_token_latency_, "The same, under its older name.");
  report.histogram("vllm:e2e_request_latency_seconds", request_latency_, "From arrival to the last token.");
  report.histogram("vllm:request_queue_time_seconds", queue_time_, "From arrival to leaving the queue.");
  report.histogram("vllm:request_prefill_time_seconds", prefill_time_, "From leaving the queue to the first token.");
  report.histogram("vllm:request_decode_time_seconds", decode_time_, "From the first token to the last.");
  report.histogram("vllm:request_inference_time_seconds", inference_time_, "From leaving the queue to the last token.");
  report.histogram("vllm:request_prompt_tokens", prompt_tokens_, "Tokens in a prompt.");
  report.histogram("vllm:request_generation_tokens", generated_tokens_, "Tokens in a reply.");
  return report.serialize();
}

}  // namespace graft::server
