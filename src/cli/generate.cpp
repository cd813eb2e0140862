#include <unistd.h>

#include <iostream>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/printing.h"
#include "workflows/predict.h"

namespace graft::cli {

int generate_command(Arguments arguments) {
  workflows::GenerateSpec spec;
  bool json = false;
  const Options options = with_option(
      spec.options(), json_switch(json, "Print the result as JSON: for one prompt, its text, tokens and finish_reason"),
      "device");
  const Usage usage{"generate", "Streams a reply to a prompt, answers every row of a file, or chats on a terminal.",
                    "graft generate --adapter runs/first --prompt 'Two large teas, please'",
                    "adapter model prompt data output max-tokens temperature seed raw"};
  if (!parse_options(usage, options, arguments)) return 0;
  if (!spec.data.sources.empty()) {
    const workflows::Outcome outcome = workflows::predict(spec, signal_listener());
    if (!spec.output.empty()) return print_outcome(outcome, json);
    fmt::print("{}", outcome.report.text);
    return outcome.stop_signal == 0 ? 0 : 128 + outcome.stop_signal;
  }
  workflows::Generator generator(spec);

  text::Chat chat;
  const auto answer = [&](const std::string& prompt) {
    chat.messages.push_back({{"role", "user"}, {"content", prompt}});
    const workflows::Report reply = generator.reply(chat, [&](const std::string& piece) {
      if (json) return;
      fmt::print("{}", piece);
      std::fflush(stdout);
    });
    fmt::print("{}\n", json ? reply.json.dump() : "");
    chat.messages.push_back({{"role", "assistant"}, {"content", reply.text}});
  };
  if (!spec.prompt.empty() || isatty(STDIN_FILENO) == 0) {
    std::string prompt = spec.prompt.empty() ? read_file("/dev/stdin") : spec.prompt;
    if (spec.prompt.empty() && prompt.ends_with('\n')) prompt.pop_back();
    if (prompt.empty()) throw InputError("there is no prompt; give --prompt, or text on standard input");
    answer(prompt);
    return 0;
  }
  log::info("Type a message; Ctrl-D ends the chat.");
  for (std::string line; std::cerr << "> " && std::getline(std::cin, line);) {
    if (!line.empty()) answer(line);
  }
  return 0;
}

}  // namespace graft::cli
