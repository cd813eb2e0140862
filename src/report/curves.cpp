#include "report/curves.h"

#include <limits>

namespace graft::report {
namespace {

// JSON has no NaN or infinity, so metrics.jsonl writes them as strings.
double number_of(const Json& value) {
  if (value.is_number()) return value.get<double>();
  return value == "inf" ? std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
}

bool is_plain_key(std::string_view key) {
  return !key.empty() && std::ranges::all_of(key, [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./").find(static_cast<char>(letter)) != std::string_view::npos;
  });
}

}  // namespace

std::vector<Curve> common_curves() {
  return {{"Loss", "train/loss", kLoss},
          {"Validation loss", "eval/loss", kValidationLoss},
          {"Test loss", "test/loss", "test_loss"},
          {"Learning rate", "train/learning_rate", "lr"},
          {"Gradient norm", "train/grad_norm", "grad_norm"},
          {"Tokens a second", "train/tokens_per_second", "tokens", "seconds"}};
}

std::vector<Curve> curves_for(const Json& line) {
  std::vector<Curve> curves = common_curves();
  for (const auto& [key, value] : line.items()) {
    if (!is_plain_key(key) || std::ranges::count(kBookkeeping, key) > 0 ||
        std::ranges::count(curves, key, &Curve::key) > 0)
      continue;
    const bool is_validation = key.starts_with(kValidationPrefix);
    const std::string name = key.substr(is_validation ? std::string_view(kValidationPrefix).size() : 0);
    if (value.is_number() || value == "nan" || value == "inf")
      curves.push_back({name, (is_validation ? "eval/" : "train/") + name, key});
  }
  return curves;
}

std::optional<double> Curve::value_in(const Json& line) const {
  if (!line.contains(key) || (!divisor.empty() && !line.contains(divisor))) return std::nullopt;
  return number_of(line[key]) / (divisor.empty() ? 1 : number_of(line[divisor]));
}

}  // namespace graft::report
