#include "workflows/evaluate/same_answer.h"

#include "base/json.h"
#include "data/names.h"

namespace graft::workflows {
namespace {

// Returns a discarded value unless the text is a JSON object or array. Deep nesting would overflow the stack in the
// comparison.
nlohmann::json structured_value(std::string_view text) {
  constexpr int kDeepest = 100;
  bool is_deep = false;
  const auto watch = [&](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
    return !(is_deep |= depth > kDeepest);
  };
  nlohmann::json value = nlohmann::json::parse(text, watch, /*allow_exceptions=*/false);
  return value.is_structured() && !is_deep ? value : nlohmann::json(nlohmann::json::value_t::discarded);
}

}  // namespace

bool is_same_answer(std::string_view prediction, std::string_view answer) {
  if (data::trimmed(prediction) == data::trimmed(answer)) return true;
  const nlohmann::json expected = structured_value(answer);
  return !expected.is_discarded() && expected == structured_value(prediction);
}

}  // namespace graft::workflows
