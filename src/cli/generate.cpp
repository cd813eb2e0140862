#include <unistd.h>

#include <iostream>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/tuned_model.h"
#include "infer/generator.h"
#include "text/detokenizer.h"

namespace graft::cli {
namespace {

struct GenerateOptions {
  std::string prompt;
  bool raw = false;
  int64_t max_tokens = 256;
  double temperature = 0;
  int64_t seed = 0;
  bool json = false;
};

// Prints the reply as it grows, and returns it.
std::string answer(infer::Model& model, const TunedModel& tuned, const GenerateOptions& options,
                   const text::Chat& chat) {
  const text::Tokenizer& tokenizer = tuned.text().tokenizer;
  infer::Request request{.max_tokens = options.max_tokens,
                         .stop_tokens = tuned.stops,
                         .sampling = {.temperature = options.temperature, .seed = static_cast<uint64_t>(options.seed)}};
  request.prompt =
      options.raw
          ? tokenizer.encode(chat.messages.back()["content"].get<std::string>(), text::Tokenizer::Specials::kAutomatic)
                .ids
          : data::encode_prompt(tuned.text(), chat);
  text::Detokenizer detokenizer(tokenizer);
  std::string text;
  const auto append = [&](const std::string& piece) {
    text += piece;
    if (options.json) return;
    fmt::print("{}", piece);
    std::fflush(stdout);
  };
  const infer::Reply reply = infer::generate(model, {request}, [&](int32_t id) { append(detokenizer.add(id)); })[0];
  append(detokenizer.finish());
  const Json result = {{"text", text}, {"tokens", reply.tokens}, {"finish_reason", reply.stopped ? "stop" : "length"}};
  fmt::print("{}\n", options.json ? result.dump() : "");
  return text;
}

}  // namespace

int generate_command(Arguments arguments) {
  ModelOptions model;
  GenerateOptions wanted;
  Compute compute;
  Options options;
  model.declare(options);
  options.insert(
      options.end(),
      {{.name = "prompt",
        .target = &wanted.prompt,
        .help = "Default: standard input, or a chat on a terminal",
        .placeholder = "TEXT"},
       {.name = "raw", .target = &wanted.raw, .help = "Continue the prompt as it is, without the chat template"},
       {.name = "max-tokens",
        .target = &wanted.max_tokens,
        .help = "The longest reply",
        .placeholder = "N",
        .least = 1},
       {.name = "temperature",
        .target = &wanted.temperature,
        .help = "0 always takes the likeliest token",
        .placeholder = "T"},
       {.name = "seed", .target = &wanted.seed, .help = "For sampling", .placeholder = "N"},
       {.name = "json", .target = &wanted.json, .help = "Print text, tokens and finish_reason as JSON"}});
  compute.declare(options);
  const Usage usage{"generate", "Streams a reply to a prompt, or chats on a terminal.",
                    "graft generate --adapter runs/first --prompt 'Two large teas, please'"};
  if (!parse_options(usage, options, arguments)) return 0;
  if (wanted.raw && !model.text.system.empty()) throw InputError("--system needs the chat template; leave out --raw");

  const auto backend = compute.start(Work::kGeneration);
  const TunedModel tuned(model, *backend);
  const parallel::Group group;
  infer::Model served(tuned.decoder, *backend, group);

  text::Chat chat;
  const auto add = [&](const char* role, const std::string& content) {
    chat.messages.push_back({{"role", role}, {"content", content}});
  };
  if (!wanted.prompt.empty() || isatty(STDIN_FILENO) == 0) {
    std::string prompt = wanted.prompt.empty() ? read_file("/dev/stdin") : wanted.prompt;
    if (wanted.prompt.empty() && prompt.ends_with('\n')) prompt.pop_back();
    if (prompt.empty()) throw InputError("there is no prompt; give --prompt, or text on standard input");
    add("user", prompt);
    answer(served, tuned, wanted, chat);
    return 0;
  }
  log::info("Type a message; Ctrl-D ends the chat.");
  for (std::string line; std::cerr << "> " && std::getline(std::cin, line);) {
    if (line.empty()) continue;
    add("user", line);
    add("assistant", answer(served, tuned, wanted, chat));
  }
  return 0;
}

}  // namespace graft::cli
