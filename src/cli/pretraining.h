#pragma once

#include "cli/model_text.h"
#include "cli/pretrain_options.h"
#include "cli/run.h"
#include "data/corpus_samples.h"

namespace graft::cli {

class Pretraining final : public Run {
 public:
  Pretraining(PretrainOptions& given, const parallel::Launch& launch, parallel::Groups groups);

 private:
  Outcome describe() const override;
  void set_hooks(train::LoopHooks& hooks) override;
  void before_steps() override;
  void after_steps(const train::Trainer& trainer, const train::LoopHooks& hooks, Outcome& outcome) override;

  fs::path find_tokenizer();
  std::optional<int64_t> end_of_document() const;
  void write_gpt_config();
  std::string load_model();
  void find_documents();
  void open_corpus();
  void choose_schedule();
  void note_order();
  data::Example example(const data::CorpusSamples& samples, int64_t index) const;
  train::Examples examples(const data::CorpusSamples& samples, int64_t first, int64_t count) const;

  PretrainOptions& options_;
  TemporaryFolder new_model_;  // The files of a GPT that flags describe.
  ModelText text_;
  int64_t length_ = 0;
  int64_t batch_size_ = 0;
  data::Corpus corpus_;
};

}  // namespace graft::cli
