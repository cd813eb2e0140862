// Answers tests/data/test_served_prompts.py, which has too many templates to start the program for each.
// Usage: rows_probe TOKENIZER_FOLDER < requests
// A request is one line of JSON: {"template", "rows"}. The reply is one line too: the stop tokens, and for each row
// either an error, or its trained sequences and the ids that the server gives the model before each answer.
#include <iostream>

#include "data/encode.h"

namespace graft::data {
namespace {

// As the server reads a request.
Json served_prompts(const Json& row, const TextFormat& format) {
  Json prompts = Json::array();
  Json earlier = Json::array();
  for (const Json& message : row["messages"]) {
    if (message["role"] == "assistant") {
      Conversation conversation;
      conversation.add_turns({"messages", earlier});
      if (row.contains("tools")) conversation.set_tools({"tools", row["tools"]});
      if (row.contains("chat_template_kwargs")) conversation.add_arguments({"kwargs", row["chat_template_kwargs"]});
      prompts.push_back(encode_prompt(format, conversation.chat));
    }
    earlier.push_back(message);
  }
  return prompts;
}

Json encode_row(const Json& row, const TextFormat& format, PromptEncoder& prompts) {
  const Columns columns({});
  Example example;
  try {
    example = encode_record(read_record(row, columns.recognise(row), columns), &format, {}, TextKind::kRow, prompts)
                  .examples[0];
  } catch (const InputError& error) {
    return {{"error", error.what()}};
  }
  Json sequences = Json::array();
  for (const Example& sequence : example.sequences())
    sequences.push_back({{"input_ids", sequence.ids}, {"labels", sequence.labels}});
  return {{"sequences", sequences}, {"stored_tokens", example.size()}, {"prompts", served_prompts(row, format)}};
}

}  // namespace
}  // namespace graft::data

int main(int argc, char** argv) try {
  using namespace graft;
  if (argc != 2) throw InputError("usage: rows_probe TOKENIZER_FOLDER < requests");
  const auto tokenizer = text::Tokenizer::load(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    const Json request = parse_json(line, "request");
    const data::TextFormat format(tokenizer, {.standard = text::TemplateSource{request["template"], "template"}},
                                  request.value("model_stops", std::vector<int32_t>()));
    Json results = Json::array();
    data::PromptEncoder prompts;
    for (const Json& row : request["rows"]) results.push_back(data::encode_row(row, format, prompts));
    std::cout << Json{{"stops", format.stops}, {"results", results}}.dump() << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
