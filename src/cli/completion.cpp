#include "cli/completion.h"

#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/positional.h"

namespace graft::cli {
namespace {

// The script asks the program for its options, so it can't go out of date. It caches each answer in the shell, since
// loading the program is most of the wait.
constexpr std::string_view kBashScript = R"bash(# Completion for graft. Load it with: source <(graft completion bash)
declare -gA _graft_answers=()

_graft() {
  local program=${1/#\~/$HOME} current=$2 previous=$3 at=1 path=() key answer name kind choices words=
  COMPREPLY=()
  while :; do
    key="$program ${path[*]}"
    answer=${_graft_answers[$key]:-$("$program" "${path[@]}" --completions 2>/dev/null)}
    _graft_answers[$key]=$answer
    ((at < COMP_CWORD)) && [[ $'\n'$answer$'\n' == *$'\n'"${COMP_WORDS[at]} command"$'\n'* ]] || break
    path+=("${COMP_WORDS[at++]}")
  done
  # What follows -- is a job's own command.
  [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " == *" -- "* ]] && return
  # Bash cuts --flag=value into three words.
  [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}

  while read -r name kind choices; do
    if [[ $kind == command ]]; then
      ((at == COMP_CWORD)) && words+=" $name"
      compopt +o default
    elif [[ $name == "$previous" && $kind != switch ]]; then
      words=$choices
      [[ $kind == text ]] || compopt +o default
      break
    elif [[ $current == -* ]]; then
      words+=" $name"
    fi
  done <<<"$answer"
  for name in $words; do
    [[ $name == "$current"* ]] && COMPREPLY+=("$name")
  done
  return 0
}

complete -o default -F _graft graft
)bash";

std::string_view completion_kind(const Option& option) {
  const auto is = [&]<class T>(T /*example*/) {
    return std::holds_alternative<T*>(option.target) || std::holds_alternative<std::optional<T>*>(option.target);
  };
  if (is(bool{})) return "switch";
  if (is(int64_t{}) || is(double{})) return "number";
  return option.choices.empty() ? "text" : "choice";
}

}  // namespace

void print_completions(const Options& options) {
  fmt::print("--help switch\n--config text\n");
  for (const Option& option : options)
    fmt::print("--{} {} {}\n", option.name, completion_kind(option), fmt::join(option.choices, " "));
}

int completion_command(Arguments arguments) {
  std::string shell = "bash";
  const Options options = {{.name = "shell", .target = &shell, .help = "The same as SHELL", .choices = {"bash"}}};
  const Usage usage{"completion", "Prints the script with which SHELL completes commands, flags and their values.",
                    "source <(graft completion bash)"};
  if (parse_options(usage, options, with_positional_as("shell", arguments, options))) fmt::print("{}", kBashScript);
  return 0;
}

}  // namespace graft::cli
