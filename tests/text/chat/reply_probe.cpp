// Parses replies and matches them with grammars, for the Python tests. Usage: reply_probe [MODEL_FOLDER] < requests
// Each request and each answer is one line of JSON. With a model a request is {"chats", "stops"}, and the last turn of
// each chat is rendered, parsed and rendered again. Without one it is {"schema" or "regex", "texts"}.
#include <iostream>
#include <random>

#include "text/chat/chat_template.h"
#include "text/chat/reply_parser.h"
#include "text/grammar/matcher.h"
#include "text/grammar/reply_grammar.h"

namespace graft::text {
namespace {

bool accepts(const std::shared_ptr<const Grammar>& grammar, std::string_view text) {
  Matcher matcher(grammar);
  std::vector starts = {grammar->start};
  if (grammar->voluntary_start) starts.push_back(*grammar->voluntary_start);
  return matcher.is_complete(matcher.step(matcher.starting_at(starts), text));
}

Json match(const Json& request) {
  ContentConstraint content = SchemaConstraint{request.value("schema", Json())};
  if (request.contains("regex")) content = RegexConstraint{request["regex"]};
  const auto grammar = std::make_shared<const Grammar>(reply_grammar({}, ReasoningBlock::kAbsent, content, "it"));
  Json accepted = Json::array();
  for (const Json& text : request["texts"]) accepted.push_back(accepts(grammar, text.get<std::string>()));
  return {{"accepted", accepted}};
}

// Returns the turn that the parser reads from pieces of at most `longest` bytes.
Json parsed_turn(ReplyParser parser, std::string_view reply, size_t longest) {
  std::mt19937 random(reply.size());
  ReplyParts parts;
  for (size_t at = 0, size = 0; at < reply.size(); at += size) {
    size = 1 + random() % longest;
    parser.add(reply.substr(at, size), parts);
  }
  parser.finish(parts);
  Json turn = {{"role", "assistant"}, {"content", parts.content}};
  if (!parts.reasoning.empty()) turn[kReasoningKey] = parts.reasoning;
  for (const ToolCall& call : parts.calls) {
    const Json function = {{"name", call.name}, {"arguments", Json::parse(call.arguments)}};
    turn["tool_calls"].push_back({{"id", "call12345"}, {"type", "function"}, {"function", function}});
  }
  return turn;
}

Json round_trip(const ChatTemplate& chat_template, const Tokenizer& tokenizer, const ReplySyntax& syntax, Chat chat) {
  const auto render = [&] { return chat_template.training_text(chat, std::vector<AnswerMask>(1)).exchanges.at(0); };
  Json result;
  try {
    const Exchange exchange = render();
    result["answer"] = exchange.answer;
    std::string reply = exchange.answer;
    if (!exchange.needs_eos) reply.resize(tokenizer.encode(reply, Tokenizer::Specials::kNone).spans.back().begin);
    for (const size_t longest : {1, 7, 1 << 20})
      result["turns"].push_back(parsed_turn({syntax, exchange.prompt, chat.tools}, reply, longest));
    ToolConstraint tools;
    for (const Json& tool : chat.tools)
      tools.tools.push_back({tool["function"]["name"], tool["function"]["parameters"], true});
    if (!tools.tools.empty() && !syntax.calls.empty())
      result["fits_grammar"] = accepts(
          std::make_shared<const Grammar>(reply_grammar(syntax, syntax.block_after(exchange.prompt), {}, "", tools)),
          reply);
    chat.messages.back() = result["turns"][0];
    result["again"] = render().answer;
  } catch (const InputError& error) {
    result["error"] = error.what();
  }
  return result;
}

Json round_trips(const Json& request, const fs::path& folder) {
  const Tokenizer tokenizer = Tokenizer::load(folder);
  const ChatTemplate chat_template = ChatTemplate::load(folder, tokenizer, request["stops"]).value();
  const ReplySyntax plain = chat_template.reply_syntax(false), with_tools = chat_template.reply_syntax(true);
  Json results = Json::array();
  for (const Json& chat : request["chats"])
    results.push_back(round_trip(chat_template, tokenizer, chat["tools"].is_null() ? plain : with_tools,
                                 {chat["messages"], chat["tools"], chat["arguments"]}));
  return {{"results", results}};
}

}  // namespace
}  // namespace graft::text

int main(int argc, char** argv) try {
  for (std::string line; std::getline(std::cin, line);) {
    const graft::Json request = graft::parse_json(line, "request");
    try {
      std::cout << (argc > 1 ? graft::text::round_trips(request, argv[1]) : graft::text::match(request)).dump() << '\n';
    } catch (const graft::InputError& error) {
      std::cout << graft::Json{{"error", error.what()}}.dump() << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
