#include "workflows/run/card_results.h"

#include <cmath>

#include "base/checksum.h"
#include "report/history.h"

namespace graft::workflows {
namespace {

constexpr std::string_view kCardChecksum = "<!-- Checksum of the lines above as Graft wrote them: ";

std::string with_card_checksum(const std::string& card) {
  return fmt::format("{}{}{:016x} -->\n", card, kCardChecksum, checksum(card));
}

// The hub requires a data set's name and type, even for private data.
std::string model_index(double validation_loss) {
  return fmt::format(
      "model-index:\n- name: fine-tuned with Graft\n  results:\n  - task: {{type: text-generation}}\n"
      "    dataset: {{name: validation rows, type: custom}}\n"
      "    metrics:\n    - {{name: Validation loss, type: loss, value: {:.4f}}}\n",
      validation_loss);
}

}  // namespace

std::string card_with_results(const std::string& card, const fs::path& run, bool keeps_best) {
  const report::History history = report::History::read_metrics(run);
  const std::vector<report::Point>& validations = history.points(report::kValidationLoss);
  std::string rows, index;
  const auto add_row = [&](std::string_view name, const report::Point& first, const report::Point& last) {
    rows += fmt::format("| {} | {:.4f} at step {:.0f} | {:.4f} at step {:.0f} |\n", name, first.value, first.step,
                        last.value, last.step);
  };
  if (const auto& losses = history.points(report::kLoss); !losses.empty())
    add_row("Training loss", losses.front(), losses.back());
  if (!validations.empty()) {
    const auto finite = [](const report::Point& point) { return std::isnan(point.value) ? INFINITY : point.value; };
    const report::Point saved = keeps_best ? std::ranges::min(validations, {}, finite) : validations.back();
    add_row("Validation loss", validations.front(), saved);
    if (std::isfinite(saved.value)) index = model_index(saved.value);
  }
  std::string text = card;
  text.insert(text.find("\n---\n") + 1, index);
  if (!rows.empty()) text += "\n## Results\n\n| | At first | In the end |\n|---|---|---|\n" + rows;
  return with_card_checksum(text + "\n");
}

bool is_unedited_card(const std::string& text) {
  return text == with_card_checksum(text.substr(0, text.rfind(kCardChecksum)));
}

}  // namespace graft::workflows
