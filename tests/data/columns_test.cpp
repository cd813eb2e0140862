// No part of a row is lost silently, and no ordinary row is refused.
#include <random>
#include <regex>

#include "data/fixture.h"
#include "text/chat/chatml.h"

namespace graft::data {
namespace {

class RowParts : public DataTest {
 protected:
  // The row's one sequence, without the template's markers.
  std::string said(std::string_view row) const {
    return std::regex_replace(show(row), std::regex("<s>|<turn>|<end>|user: |assistant: "), "");
  }
};

TEST_F(RowParts, WellKnownDataSetsNeedNoFlag) {
  const std::string messages = R"([{"role": "user", "content": "Why so?"}, {"role": "assistant", "content": "Thus."}])";
  const std::string turns = R"([{"from": "human", "value": "Why so?", "weight": 0.0},
                                {"from": "gpt", "value": "Thus.", "weight": 1.0}])";
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): long rows take several lines.
  for (const std::string& row : std::vector<std::string>{
           R"({"instruction": "Why so?", "input": "", "output": "Thus.", "text": "Below is an instruction that )"
           R"(describes a task. Write a response that appropriately completes the request.\n\n### Instruction:\n)"
           R"(Why so?\n\n### Response:\nThus."})",
           R"({"instruction": "Why so?", "context": "", "response": "Thus.", "category": "open_qa"})",
           R"({"prompt": "Why so?", "prompt_id": "f0e3", "category": "Chat", "messages": )" + messages + "}",
           R"({"id": "x_1", "dataset": "flan", "source": "a/b", "messages": )" + messages + "}",
           R"({"source": "glaive", "score": 4.5, "title": "Any", "views": 7, "custom_instruction": false, )"
           R"("system_prompt": null, "topic": "logic", "conversations": )" +
               turns + "}",
           R"({"id": "niv.242", "system_prompt": "", "question": "Why so?", "response": "Thus."})",
           R"({"Unnamed: 0": 3, "questionId": 9, "created_at": "2024-01-01", "meta": {"a": "b"}, "quality_score": 1, )"
           R"("question": "Why so?", "answer": "Thus."})"}) {
    EXPECT_EQ(log_of([&] { EXPECT_EQ(said(row), "Why so?\n«Thus.»\n"); }), "") << row;
  }
  // NOLINTEND(bugprone-suspicious-missing-comma)
  EXPECT_EQ(show(R"({"id": "1", "url": "https://x", "title": "Ox", "text": "T"})"), "<s>«T</s>»");
}

TEST_F(RowParts, ContextHistoryAndSystemColumnsAreUsed) {
  EXPECT_EQ(said(R"({"instruction": "Q", "context": "C", "response": "A"})"), "Q\n\nC\n«A»\n");
  EXPECT_EQ(said(R"({"instruction": "Q", "input": "[]", "output": "A", "history": "[]"})"), "Q\n\n[]\n«A»\n");
  EXPECT_EQ(said(R"({"instruction": "Q", "output": "A", "history": [["1", "2"]]})"), "1\n«2»\nQ\n«A»\n");
  EXPECT_EQ(said(R"({"system_prompt": "S", "question": "Q", "answer": "A"})"), "system: S\nQ\n«A»\n");
  options.ignore_columns = "Context";
  EXPECT_EQ(said(R"({"instruction": "Q", "context": "C", "response": "A"})"), "Q\n«A»\n");
}

TEST_F(RowParts, AColumnThatWouldBeLostStopsTheRunWithItsFlag) {
  options.skip_bad_rows = true;  // It is no way round.
  const std::string chat = R"("messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])";
  const std::string pair = R"("question": "Is it 17?", "answer": "B")";
  for (const auto& [columns, flag] : std::vector<std::pair<std::string, std::string>>{
           {pair + R"(, "A": 1, "choices": ["4", "7"])", "A,choices"},
           {pair + R"(, "it's here": "x")", R"('it'\''s here')"},
           {pair + R"(, "text": "Is it 17? It was 16. B")", "text"},
           {pair + R"(, "source": "The shop at the end of the lane first opened its doors in the spring of 1999.")",
            "source"},
           {pair + R"(, "task": "Answer in French")", "task"},
           {pair + R"(, "chosen": "x", "rejected": "y")", "chosen,rejected"},
           {R"("text": "It is good", "label": "good")", "label"},
           {chat + R"(, "label": false)", "label"},
           {chat + R"(, "images": ["a.png"])", "images"},
           {chat + R"(, "weight": 0.5)", "weight"}}) {
    options.ignore_columns = "";
    EXPECT_THAT(loading(fmt::format(R"({{"question": "Q", "answer": "A"}}{{{}}})", columns)),
                refused_with("--ignore-columns " + flag));
    options.ignore_columns = flag.starts_with('\'') ? "it's here" : flag;
    EXPECT_EQ(load("{" + columns + "}").examples.size(), 1) << columns;
  }
}

TEST_F(RowParts, PreferenceDataIsNamedWithAWayToTrainTheChosenAnswer) {
  const std::string row = R"({"conversations": [{"from": "human", "value": "Q"}],
    "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}})";
  EXPECT_THAT(loading(row), refused_with("--columns prompt=conversations,completion=chosen --ignore-columns rejected"));
  EXPECT_THAT(loading(R"({"prompt": "Q", "chosen": "A", "rejected": "B"})"), refused_with("preference data"));
  options.columns = "prompt=conversations,completion=chosen";
  options.ignore_columns = "rejected";
  EXPECT_EQ(said(row), "Q\n«A»\n");
}

TEST_F(RowParts, TemplatesMakeThePromptAndTheAnswerOfAnyColumns) {
  options.prompt_template = "{{ subject }}: {{ row['the body'] }}{% if note %} ({{ note }}){% endif %}";
  options.completion_template = R"({{ {"team": team} | tojson }})";
  const std::string header = "ID,Subject,The body,note,team\n";
  EXPECT_THAT(shown(load(header + "1,S,{{ 7 }},,billing\n2,T,B,N,a \"b\"\n", "d.csv")),
              ElementsAre(HasSubstr("user: S: {{ 7 }}<end>\n<turn>assistant: «{\"team\": \"billing\"}<end>»"),
                          HasSubstr("user: T: B (N)<end>\n<turn>assistant: «{\"team\": \"a \\\"b\\\"\"}<end>»")));
  EXPECT_THAT(loading(header + "1,S,B,N,\n", "d.csv"), refused_with(R"(d.csv:2: "team" is null or empty)"));
  EXPECT_THAT(loading("subject,the body,team\nS,B,T\n", "d.csv"), refused_with(R"(has a column "note")"));
  EXPECT_THAT(loading("subject,note,team,urgent\nS,N,T,yes\n", "d.csv"), refused_with(R"(the column "urgent")"));
  const std::string pair = R"({"prompt": "Q", "completion": "A"})";
  EXPECT_THAT(loading(pair), refused_with("which --prompt-template names"));
  options.columns_are_optional = true;
  EXPECT_EQ(said(pair), "Q\n«A»\n");
}

// Rows of every shape, with a word of its own in each part that isn't metadata.
class RowMaker {
 public:
  explicit RowMaker(unsigned seed) : random_(seed) {}

  Json row() {
    Json made = one_in(8) ? Json{{"text", word()}} : one_in(2) ? pair() : chat();
    const bool is_chat = made.contains("messages") || made.contains("contents");
    if (one_in(4)) made[pick({"system", "system_prompt", "systemInstruction"})] = word();
    if (one_in(6)) made[pick({"tools", "functions"})] = {{{"name", "f"}, {"description", word()}}};
    if (one_in(8)) made["chat_template_kwargs"][pick({"documents", "persona"})] = {{{"text", word()}}};
    if (one_in(8)) made["history"] = Json::array({Json::array({word(), word()})});
    if (one_in(5)) made[pick({"context", "input", "document", "passage", "image", "reasoning", "rejected"})] = word();
    if (!is_chat && one_in(6)) made[pick({"summary", "A", "hint", "subject", "explanation", "choices"})] = word();
    if (one_in(2)) made[pick({"id", "source", "score", "category"})] = 7;
    return made;
  }

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }
  const char* pick(std::initializer_list<const char*> names) { return names.begin()[random_() % names.size()]; }
  std::string word() { return fmt::format("w{}w", ++words_); }

  Json pair() {
    return {{pick({"instruction", "prompt", "question", "query"}), word()},
            {pick({"output", "completion", "answer", "response"}), word()}};
  }

  Json answer() {
    Json turn = {{"role", "assistant"}, {"content", word()}};
    if (one_in(6)) turn["content"] = {{{"type", "reasoning"}, {"value", word()}}, {{"text", word()}}};
    if (one_in(6)) turn["content"] = {{{"reasoningContent", {{"reasoningText", {{"text", word()}}}}}}, word()};
    if (one_in(6)) turn["content"] = fmt::format("<think>{}</think>{}", word(), word());
    if (one_in(5)) turn[pick({"reasoning_content", "thinking", "reasoning"})] = word();
    if (one_in(12)) turn[pick({"text", "context", "image"})] = word();
    return turn;
  }

  Json chat() {
    Json turns = Json::array();
    if (one_in(3)) turns.push_back({{"role", "system"}, {"content", word()}});
    for (unsigned rounds = 1 + random_() % 3; rounds > 0; --rounds) {
      turns.push_back({{"role", "user"}, {"content", one_in(2) ? Json(word()) : Json{{{"text", word()}}, word()}}});
      if (one_in(5)) {
        const Json call = {{"name", "f"}, {"arguments", {{"x", word()}}}};
        turns.push_back({{"role", "assistant"}, {"content", one_in(2) ? word() : ""}, {"tool_calls", Json(1, call)}});
        const Json result = {{"type", "tool_result"}, {"content", word()}};
        turns.push_back(one_in(2) ? Json{{"role", "tool"}, {"content", word()}}
                                  : Json{{"role", "user"}, {"content", Json::array({result, word()})}});
      }
      turns.push_back(answer());
    }
    return {{pick({"messages", "contents"}), turns}};
  }

  std::mt19937 random_;
  int words_ = 0;
};

// Whether a refusal names a part that the row has.
bool names_a_part(const std::string& message, const std::string& row) {
  const std::vector<std::pair<const char*, const char*>> parts = {
      {"the tools", "tools|functions"},      {"the documents", "documents"},          {"tool call", "tool_calls"},
      {"some or all of message", "<think>"}, {"the reasoning", "reasoning|thinking"}, {"has no chat template", "."},
      {"preference data", "rejected"}};
  const auto is_named = [&](const auto& part) {
    return message.find(part.first) != std::string::npos && std::regex_search(row, std::regex(part.second));
  };
  std::smatch quoted;
  const bool quotes_a_key =
      std::regex_search(message, quoted, std::regex(R"("\w+")")) && row.find(quoted.str() + ":") != std::string::npos;
  return quotes_a_key || std::ranges::any_of(parts, is_named);
}

TEST_F(RowParts, EveryWordOfAGeneratedRowIsInTheTokensOrTheRefusalNamesItsPart) {
  const std::string chatml = text::chatml_template(format.tokenizer);
  const char* forgetful =
      "{% for m in messages if m.role != 'system' %}<turn>{{ m.role }}: {{ m.content.split('</think>')[-1] }}<end>"
      "{% endfor %}{% if add_generation_prompt %}<turn>assistant: <think>{% endif %}";
  const std::regex word(R"(w\d+w)");
  RowMaker maker(5);
  for (const char* chat_template : {chatml.c_str(), kTemplate, forgetful, static_cast<const char*>(nullptr)}) {
    format = make_format(chat_template);
    int trained = 0;
    for (int count = 0; count < 250; ++count) {
      const std::string row = maker.row().dump();
      std::ofstream(folder.path() / "d.jsonl") << row;
      try {
        std::string tokens;
        for (const Example& example : load_sources({folder.path() / "d.jsonl"}).examples)
          tokens += format.tokenizer.decode(example.ids);
        for (std::sregex_iterator each(row.begin(), row.end(), word); each != std::sregex_iterator(); ++each)
          ASSERT_THAT(tokens, HasSubstr(each->str())) << row;
        ++trained;
      } catch (const InputError& error) {
        ASSERT_TRUE(names_a_part(error.what(), row)) << error.what() << "\n" << row;
        ASSERT_THAT(error.what(), HasSubstr(" --")) << row;
      }
    }
    EXPECT_GT(trained, 50);
  }
}

}  // namespace
}  // namespace graft::data
