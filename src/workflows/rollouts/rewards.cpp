#include "workflows/rollouts/rewards.h"

#include <cmath>
#include <map>

#include "base/spelling.h"
#include "data/names.h"
#include "text/grammar/json_schema.h"
#include "text/regex.h"
#include "workflows/evaluate/same_answer.h"
#include "workflows/rollouts/python_rewards.h"

namespace graft::workflows {
namespace {

constexpr std::string_view kRegex = "regex:";
constexpr std::string_view kSchema = "json-schema:";
constexpr std::string_view kCaller = "python:";  // A function of the Python program that started the run.

using Judge = std::function<bool(std::string_view completion, const Json& answer)>;

// A model that reasons first is judged on what it says afterwards.
std::string_view after_reasoning(std::string_view text) {
  constexpr std::string_view kEnd = "</think>";
  const size_t end = text.rfind(kEnd);
  return end == std::string_view::npos ? text : text.substr(end + kEnd.size());
}

// A built-in reward is 1 or 0.
Reward built_in(std::string name, const Judge& judge, const decltype(Reward::applies)& applies = {}) {
  const auto score = [judge, applies](const RewardQuery& query) {
    RewardValues scored;
    scored.values.resize(query.texts.size());
    for (size_t i = 0; i < query.texts.size(); ++i) {
      const data::RewardInputs& row = query.rows[query.row_of(i)];
      try {
        if (!applies || applies(row)) scored.values[i] = judge(query.texts[i], row.answer) ? 1 : 0;
      } catch (const Error& error) {
        throw RewardFailure(error.what(), query.row_of(i));
      }
    }
    return scored;
  };
  return {std::move(name), score, applies};
}

Reward exact_reward() {
  return built_in(
      "exact",
      [](std::string_view text, const Json& answer) {
        return is_same_answer(after_reasoning(text), answer.get<std::string>());
      },
      [](const data::RewardInputs& row) {
        return row.answer.is_string() && !data::trimmed(row.answer.get<std::string>()).empty();
      });
}

Reward number_reward() {
  const auto judge = [](std::string_view text, const Json& answer) {
    const std::optional<double> given = last_number(after_reasoning(text)),
                                wanted = last_number(answer.get<std::string>());
    return given && wanted && std::abs(*given - *wanted) <= 1e-13 * std::abs(*wanted);
  };
  return built_in("number", judge, [](const data::RewardInputs& row) {
    return row.answer.is_string() && last_number(row.answer.get<std::string>());
  });
}

Reward schema_reward(const fs::path& file) {
  const text::JsonSchema schema(read_json(file), file.string());
  return built_in("json-schema",
                  [schema](std::string_view text, const Json&) { return schema.accepts_text(after_reasoning(text)); });
}

// Splits FILE.py:FUNCTION. The file is empty for any other text.
std::pair<std::string, std::string> file_and_function(const std::string& given) {
  const size_t colon = given.rfind(':');
  if (given.starts_with(kRegex) || colon == std::string::npos || !given.substr(0, colon).ends_with(".py")) return {};
  return {given.substr(0, colon), given.substr(colon + 1)};
}

}  // namespace

std::optional<double> last_number(std::string_view text) {
  // A minus that follows a word or a bracket is a subtraction or a hyphen.
  static const text::Regex kNumber(
      R"((?:(?<![\w)\]])[-−])?\$?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![\w.])(?=\.[0-9]))(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?(?:/[0-9]+)?)");
  const std::vector<std::string_view> matches = kNumber.find_all(text);
  if (matches.empty()) return std::nullopt;
  std::string plain = matches.back().starts_with("−") ? "-" : "";
  std::ranges::copy_if(matches.back(), std::back_inserter(plain),
                       [](char byte) { return byte != ',' && byte != '$' && (byte & 0x80) == 0; });
  const size_t slash = plain.find('/');
  const double value =
      std::strtod(plain.c_str(), nullptr) / (slash == std::string::npos ? 1 : std::strtod(&plain[slash + 1], nullptr));
  return std::isfinite(value) ? std::optional(value) : std::nullopt;
}

std::string absolute_reward(const std::string& given) {
  const auto absolute = [](const fs::path& path) { return fs::absolute(path).lexically_normal().string(); };
  if (given.starts_with(kSchema) && given != kSchema)
    return std::string(kSchema) + absolute(given.substr(kSchema.size()));
  const auto [file, function] = file_and_function(given);
  return file.empty() ? given : absolute(file) + ":" + function;
}

std::vector<Reward> load_rewards(const std::vector<std::string>& given, double seconds) {
  std::vector<Reward> rewards;
  std::map<std::string, std::shared_ptr<PythonRewards>> modules;  // A file's functions share its global variables.
  const auto from_python = [&](const std::string& file, const std::string& function) {
    std::shared_ptr<PythonRewards>& module = modules[file];
    if (!module) module = std::make_shared<PythonRewards>(file);
    module->check(function, seconds);
    return Reward{function, [module, function](const RewardQuery& query) { return module->call(function, query); }};
  };
  const auto load = [&](const std::string& each) {
    if (each == "exact") return exact_reward();
    if (each == "number") return number_reward();
    if (each.starts_with(kRegex) && each != kRegex) {
      return built_in("regex", [pattern = text::Regex(each.substr(kRegex.size()))](std::string_view text, const Json&) {
        return !pattern.find_all(text).empty();
      });
    }
    if (each.starts_with(kSchema)) return schema_reward(each.substr(kSchema.size()));
    if (each.starts_with(kCaller)) return from_python("", each.substr(kCaller.size()));
    if (const auto [file, function] = file_and_function(each); !file.empty()) return from_python(file, function);
    throw InputError("is not exact, number, regex:PATTERN, json-schema:FILE or FILE.py:FUNCTION");
  };
  std::map<std::string, int> uses;
  for (const std::string& each : given) {
    try {
      std::string& name = rewards.emplace_back(load(each)).name;
      if (const int count = ++uses[name]; count > 1) name += fmt::format("_{}", count);
    } catch (const Error& error) {
      throw InputError("{}: {}", spell("reward", each), error.what());
    }
  }
  return rewards;
}

}  // namespace graft::workflows
