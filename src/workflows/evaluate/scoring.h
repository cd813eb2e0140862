// Scores a model on each row of a data set.
#pragma once

#include "data/dataset.h"
#include "workflows/inputs/constraint_spec.h"
#include "workflows/inputs/tuned_model.h"

namespace graft::workflows {

// A row's last answer, and the prompt that comes before it.
struct Question {
  std::vector<int32_t> prompt;
  std::vector<int32_t> answer;  // Without its stop token.
};

Question last_question(const data::Example& row, std::span<const int32_t> stops);

// Decodes tokens as valid UTF-8, without the space around them.
std::string readable_text(const text::Tokenizer& tokenizer, const std::vector<int32_t>& ids);

// Gives prompts as a person would read them: without the text that the chat template puts around every question.
class PromptText {
 public:
  explicit PromptText(const data::TextFormat& format);
  std::string operator()(const std::vector<int32_t>& prompt) const;

 private:
  text::Tokenizer tokenizer_;
  std::string before_, after_;
};

struct RowScore {
  double summed_loss = 0;
  int64_t trained_tokens = 0;             // It is 0 if the row's answers all lie past the length limit.
  std::optional<std::string> prediction;  // It is empty unless the row was answered.
  bool is_right = false;

  double loss() const { return summed_loss / static_cast<double>(trained_tokens); }
};

struct Scores {
  std::vector<RowScore> rows;

  RowScore total() const;  // Only its loss and its tokens count.
  int64_t answered() const;
  double share_right() const;
};

struct Scoring {
  const data::Dataset& dataset;
  const data::TextFormat* format;  // If it isn't null, each row's last answer is generated greedily too.
  std::vector<int32_t> stops;
  int64_t loss_length;  // Rows are cut to this for the loss.
  ReplyMasks masks;

  // A row that doesn't fit in the model's context isn't answered. `label` names the progress bars.
  Scores operator()(const model::Decoder& decoder, const model::Adapter& adapter, const ops::Backend& backend,
                    const std::string& label) const;
};

}  // namespace graft::workflows
