#pragma once

#include "infer/model.h"
#include "workflows/inputs/constraint_spec.h"
#include "workflows/inputs/data_spec.h"
#include "workflows/inputs/tuned_model.h"
#include "workflows/report.h"

namespace graft::workflows {

struct GenerateSpec {
  ModelSpec model;
  std::string prompt;  // The front end passes it to Generator::reply, or finds its prompts elsewhere.
  DataSpec data;       // These two are for predict().
  std::string output;
  bool raw = false;
  int64_t max_tokens = 256;
  double temperature = 0;
  int64_t seed = 0;
  ConstraintSpec constraint;
  Compute compute;

  Options options();
  void check() const;  // Throws an InputError for options that contradict each other.
};

// Holds a loaded model, and answers chats with it one at a time.
class Generator {
 public:
  explicit Generator(GenerateSpec spec);

  // Hands each piece of the reply to `on_text` as it is generated. The report's text is the whole reply.
  Report reply(const text::Chat& chat, const std::function<void(const std::string& piece)>& on_text);

 private:
  GenerateSpec spec_;
  std::unique_ptr<ops::Backend> backend_;
  TunedModel tuned_;
  ReplyMasks masks_;
  parallel::Group one_rank_;
  infer::Model model_;
};

}  // namespace graft::workflows
