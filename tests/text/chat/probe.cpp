// Renders chats for tests/parity/test_chat_template.py. Usage: chat_probe MODEL_FOLDER < requests
// A request is one line of JSON: {"chats": [{"messages", "tools"}], "template" (by default the model's), "mode"},
// with perhaps the model's "stops". The reply is one line too. The mode is "plain", "prompt" or "training".
#include <iostream>

#include "base/error.h"
#include "text/chat/chat_template.h"

namespace graft::text {
namespace {

Json render(const ChatTemplate& chat_template, const Chat& chat, const std::string& mode) {
  try {
    if (mode != "training") return {{"text", chat_template.render(chat, mode == "prompt")}};
    Json exchanges = Json::array();
    const std::vector<AnswerMask> all_trained(chat.messages.size());
    for (const Exchange& exchange : chat_template.training_text(chat, all_trained).exchanges)
      exchanges.push_back(Json::array({exchange.prompt, exchange.answer}));
    return {{"exchanges", exchanges}};
  } catch (const InputError& error) {
    return {{"error", error.what()}};
  }
}

Json answer(const Json& request, const fs::path& folder, const Tokenizer& tokenizer) {
  try {
    const auto stops = request.value("stops", std::vector<int32_t>());
    const ChatTemplate chat_template = request.contains("template")
                                           ? ChatTemplate(request["template"], "template", tokenizer)
                                           : ChatTemplate::load(folder, tokenizer, stops).value();
    Json results = Json::array();
    for (const Json& chat : request["chats"]) {
      results.push_back(render(chat_template, {chat["messages"], chat.value("tools", Json())}, request["mode"]));
    }
    const std::optional<int32_t> end = chat_template.end_of_turn();
    return {{"results", results}, {"end_of_turn", end ? Json(*end) : Json()}, {"stops", chat_template.stop_tokens()}};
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
