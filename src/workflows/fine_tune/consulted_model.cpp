#include "workflows/fine_tune/consulted_model.h"

#include "base/checksum.h"
#include "base/spelling.h"
#include "model/weights/identity.h"
#include "model/weights/sharding.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/tuned_model.h"

namespace graft::workflows {
namespace {

bool needs_reference(const train::ObjectiveSettings& objective) {
  const auto* pairs = std::get_if<train::PairSettings>(&objective);
  const auto* grpo = std::get_if<train::GrpoSettings>(&objective);
  return (pairs != nullptr && pairs->has_reference) || (grpo != nullptr && grpo->beta > 0) ||
         std::holds_alternative<train::KtoSettings>(objective);
}

// The models are compared id by id, so each id must be the same token in both. A head may have more rows than its
// tokenizer has tokens, and those rows needn't match.
void check_same_tokens(const LoadedModel& student, const ModelText& own, int64_t vocabulary, const std::string& place) {
  const int64_t students = student.trained.vocabulary();
  if (!student.text.format || !own.format) {
    if (students == vocabulary) return;
    throw InputError("{}: has {} tokens, and the student {}; choose one with the same tokenizer", place, vocabulary,
                     students);
  }
  const text::Tokenizer &left = student.text.format->tokenizer, &right = own.format->tokenizer;
  for (int32_t id = 0; id < std::min<int64_t>(left.size(), students); ++id) {
    const std::string token = left.decode({id}), other = id < vocabulary ? right.decode({id}) : "";
    if (token == other) continue;
    throw InputError("{}: token {} is {:?} to it, but {:?} to the student; choose one with the same tokenizer", place,
                     id, other, token);
  }
}

Consulted load_other_model(std::string& name, const std::string& place, const LoadedModel& student, int64_t longest_row,
                           parallel::Groups groups) {
  name = find_model(name, hub::ModelFiles::kWithoutWeights).pinned();
  const ModelFolders folders(name, "");
  ModelToConsult model{.decoder = load_base(folders.base_folder)};
  const model::Decoder& decoder = *model.decoder;
  model.quantized = folders.is_nf4(decoder.config, "");
  model.adapter = folders.load_adapter({}, decoder);
  check_same_tokens(student, load_model_text(folders.base_folder, folders.adapter_folder, {}),
                    decoder.vocabulary_size(model.adapter), place);
  if (decoder.config.has_learned_positions() && longest_row > decoder.config.max_positions) {
    throw InputError("{}: has only {} positions, and a row may have {} tokens; give {}", place,
                     decoder.config.max_positions, longest_row, spell("max-length", decoder.config.max_positions));
  }
  model::check_layout(decoder, groups.tensor.size(), groups.all.size());
  std::string fingerprint =
      fmt::format("{:016x}{}", model::fingerprint(decoder), folders.peft ? file_checksum(folders.peft->place) : "");
  return {std::move(model), std::move(fingerprint)};
}

}  // namespace

Consulted load_consulted_model(FineTuneSpec& spec, const train::ObjectiveSettings& objective,
                               const LoadedModel& student, int64_t longest_row, parallel::Groups groups) {
  if (std::string& teacher = spec.objective.teacher; !teacher.empty())
    return load_other_model(teacher, spec.recipe ? "teacher_checkpointer" : spell("teacher", teacher), student,
                            longest_row, groups);
  if (!needs_reference(objective)) return {};
  if (spec.recipe && !spec.recipe->reference_model.empty())
    return load_other_model(spec.recipe->reference_model, "ref_checkpointer", student, longest_row, groups);
  if (spec.full()) return {ModelToConsult{.decoder = student.trained.decoder}};
  return {ModelToConsult{.adapter_is_new = spec.adapter.init_adapter.empty()}};
}

}  // namespace graft::workflows
