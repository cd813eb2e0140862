// Answers tests/parity/test_chat_template.py. Usage: chat_probe MODEL_FOLDER < requests
// A request is one line of JSON: {"chats": [{"messages", "tools"}], "template" (else the model's), "mode"}.
// The reply is one line too. A mode is "plain", "prompt" or "marked".
#include <iostream>

#include "base/error.h"
#include "base/progress.h"
#include "text/chat/chat_template.h"

namespace graft::text {
namespace {

Json render(const ChatTemplate& chat_template, const Chat& chat, const std::string& mode, double& seconds) {
  try {
    if (mode != "marked") return {{"text", chat_template.render(chat, mode == "prompt")}};
    const Stopwatch watch;
    const MarkedText marked = chat_template.render_marked(chat);
    seconds += watch.seconds();
    Json answers = Json::array();
    for (const Span& span : marked.answers) answers.push_back({span.begin, span.end});
    return {{"text", marked.text}, {"answers", answers}};
  } catch (const InputError& error) {
    return {{"error", error.what()}};
  }
}

Json answer(const Json& request, const fs::path& folder, const Tokenizer& tokenizer) {
  try {
    const ChatTemplate chat_template = request.contains("template")
                                           ? ChatTemplate(request["template"], "template", tokenizer)
                                           : ChatTemplate::load(folder, tokenizer).value();
    Json results = Json::array();
    double seconds = 0;
    for (const Json& chat : request["chats"]) {
      results.push_back(
          render(chat_template, {chat["messages"], chat.value("tools", Json())}, request["mode"], seconds));
    }
    const std::optional<int32_t> end = chat_template.end_of_turn();
    return {{"results", results}, {"end_of_turn", end ? Json(*end) : Json()}, {"marking_seconds", seconds}};
  } catch (const InputError& error) {
    return {{"results", Json(request["chats"].size(), Json{{"error", error.what()}})}};
  }
}

}  // namespace
}  // namespace graft::text

int main(int argc, char** argv) try {
  if (argc != 2) throw graft::InputError("usage: chat_probe MODEL_FOLDER < requests");
  std::ios::sync_with_stdio(false);
  const auto tokenizer = graft::text::Tokenizer::load(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << graft::text::answer(graft::parse_json(line, "request"), argv[1], tokenizer).dump() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
