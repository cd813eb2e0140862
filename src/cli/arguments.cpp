#include "cli/arguments.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/error.h"
#include "cli/completion.h"
#include "cli/option_groups.h"
#include "options/option_file.h"

namespace graft::cli {
namespace {

using Words = std::vector<std::string>;

template <class... Types>
bool targets(const Option& option) {
  return (std::holds_alternative<Types*>(option.target) || ...);
}

std::string help_of(const Option& option) {
  const Json value = option.value();
  std::string help = option.help;
  if (!value.is_null() && !value.is_boolean())
    help += fmt::format(" (default: {})", value.is_string() ? value.get<std::string>() : value.dump());
  return help;
}

std::string placeholder_of(const Option& option) {
  return option.choices.empty() ? option.placeholder : fmt::format("{}", fmt::join(option.choices, "|"));
}

std::string_view type_of(const Option& option) {
  if (targets<bool, std::optional<bool>>(option)) return "switch";
  if (targets<int64_t, std::optional<int64_t>>(option)) return "integer";
  if (targets<double, std::optional<double>>(option)) return "number";
  return targets<Words>(option) ? "list" : "text";
}

Json describe(const Usage& usage, const Options& options) {
  Json described = {{"summary", usage.summary}, {"example", usage.example}, {"options", Json::array()}};
  for (const OptionGroup& group : group_options(usage, options)) {
    for (const Option* option : group.options) {
      described["options"].push_back({{"name", option->name},
                                      {"aliases", option->aliases},
                                      {"group", group.heading},
                                      {"type", type_of(*option)},
                                      {"choices", option->choices},
                                      {"placeholder", placeholder_of(*option)},
                                      {"help", help_of(*option)}});
    }
  }
  return described;
}

CLI::Option* declare(CLI::App& app, const Option& option) {
  std::string names = "--" + option.name;
  for (const std::string& alias : option.aliases) names += ",--" + alias;
  CLI::Option* flag = app.add_option(names)->description(help_of(option));
  if (targets<bool, std::optional<bool>>(option)) return flag->expected(0)->take_last();
  flag->type_name(placeholder_of(option));
  return targets<Words>(option) ? flag->expected(1, -1)->allow_extra_args()->take_all()
                                : flag->expected(1)->take_last();
}

// CLI11 would read the value "[PAD]" as a list that holds "PAD". Appending a zero byte, which no real argument can
// have, hides the closing bracket from it.
Words guarded(Words words) {
  for (std::string& word : words) word += word.ends_with(']') ? std::string(1, '\0') : "";
  return words;
}

Words unguarded(Words words) {
  for (std::string& word : words) std::erase(word, '\0');
  return words;
}

}  // namespace

Options with_option(Options options, Option added, std::string_view next) {
  options.insert(std::ranges::find(options, next, &Option::name), std::move(added));
  return options;
}

bool parse_options(const Usage& usage, const Options& options, Arguments arguments,
                   const std::vector<Precedence>& precedences) {
  if (asks_for_completions(arguments)) {
    print_completions(options);
    return false;
  }
  if (arguments.size() == 1 && arguments[0] == "--describe") {
    fmt::print("{}\n", describe(usage, options).dump());
    return false;
  }
  CLI::App app(usage.summary, "graft " + usage.command);
  app.allow_extras();
  app.set_help_flag();  // It is added again below, after the command's own options.
  std::vector<const CLI::Option*> flags(options.size());
  std::string heading;
  for (const OptionGroup& group : group_options(usage, options)) {
    heading = group.heading;
    for (const Option* option : group.options) flags[option - options.data()] = declare(app, *option)->group(heading);
  }
  if (heading != "Options") heading = "Other options";
  const CLI::Option* config = app.add_option("--config")
                                  ->description("A YAML file of these options; flags win")
                                  ->type_name("FILE")
                                  ->group(heading);
  app.set_help_flag("-h,--help", "Print this help")->group(heading);
  try {
    app.parse(guarded({arguments.rbegin(), arguments.rend()}));
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}\nExample: {}\n", app.help(), usage.example);  // As a footer it would be wrapped, and not paste.
    return false;
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see `graft {} --help`", error.what(), usage.command);
  }
  if (const Words extra = unguarded(app.remaining()); !extra.empty()) {
    const std::string word = extra[0].substr(0, extra[0].find('='));
    Words names(options.size());
    std::ranges::transform(options, names.begin(), &Option::name);
    throw InputError("{} is not an option of `graft {}`{}", word, usage.command,
                     option_suggestion(word.substr(std::min(word.size(), word.find_first_not_of('-'))), names, "--"));
  }

  Words cancelled_keys;
  for (size_t i = 0; i < options.size(); ++i) {
    if (flags[i]->results().empty()) continue;
    const std::string& name = options[i].name;
    for (const auto& [flag, keys] : precedences) {
      if (flag == name || flag == fmt::format("{}={}", name, flags[i]->results().back()))
        cancelled_keys.insert(cancelled_keys.end(), keys.begin(), keys.end());
    }
  }
  if (config->count() > 0) read_option_file(options, unguarded(config->results()).back(), cancelled_keys);
  for (size_t i = 0; i < options.size(); ++i) {
    const Option& option = options[i];
    const Words words = unguarded(flags[i]->results());
    if (!words.empty()) option.set(targets<Words>(option) ? words : Words{words.back()}, "--" + option.name);
    if (option.required && option.value().is_null())
      throw InputError("--{} is required; for example: {}", option.name, usage.example);
  }
  return true;
}

}  // namespace graft::cli
