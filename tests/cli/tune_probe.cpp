// Answers requests, one JSON object a line, with what `tune` makes of them before it trains.
#include <iostream>

#include "base/error.h"
#include "cli/tune/invocation.h"
#include "frontends/torchtune/config/config.h"
#include "frontends/torchtune/config/yaml.h"
#include "frontends/torchtune/dataset/samples.h"

namespace graft::cli::tune {
namespace {

using namespace torchtune;

Json steps_of(const Recipe& recipe, int64_t ranks) {
  const workflows::TrainingData loaded = load_training_data(recipe, INT32_MAX, ranks, 2);
  Json steps = Json::array();
  for (int64_t step = 1; step <= recipe.epochs * loaded.steps_per_epoch; ++step) {
    Json& rows = steps.emplace_back(Json::array());
    for (const int64_t row : loaded.rows_of(step))
      rows.push_back({loaded.training.examples[row].ids, loaded.training.examples[row].labels});
  }
  return steps;
}

Json answer(const Json& request) {
  const auto arguments = request.at("arguments").get<std::vector<std::string>>();
  if (request.contains("yaml")) {
    const Json config = with_overrides(parse_yaml(request["yaml"], "config"), arguments);
    return {{"text", yaml_text(config)}, {"resolved", resolved(config)}};
  }
  const auto [torchrun, recipe] = read_invocation(arguments);
  if (request.contains("ranks")) return {{"steps", steps_of(recipe, request["ranks"])}};
  return {{"notices", recipe.notices},
          {"config", recipe.used},
          {"variables", torchrun.for_launcher(request.value("variables", Variables()))}};
}

}  // namespace
}  // namespace graft::cli::tune

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << graft::cli::tune::answer(graft::Json::parse(line)) << "\n";
    } catch (const graft::InputError& error) {
      std::cout << graft::Json{{"error", error.what()}} << "\n";
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
