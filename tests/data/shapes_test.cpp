#include <random>

#include "data/fixture.h"

namespace graft::data {
namespace {

using Shapes = DataTest;
using Masks = DataTest;
using Dialects = DataTest;

constexpr const char* kPair = R"({"prompt": "Q", "completion": "A"})";

// A user turn and its answer, as show() gives them.
std::string turns(const std::string& user = "Q", const std::string& answer = "A") {
  return "<turn>user: " + user + "<end>\n<turn>assistant: «" + answer + "<end>»\n";
}

TEST_F(Shapes, EveryPairIsAUserAndAnAssistantTurnInAnyLetterCase) {
  for (const char* row :
       {kPair, R"({"Instruction": "Q", "Output": "A"})", R"({"input": "Q", "output": "A"})",
        R"({"instruction": "Q", "input": "", "response": "A"})", R"({"ANSWER": "A", "question ": "Q"})",
        R"({"instruction": "Q", "input": null, "output": "A", "messages": null})"}) {
    EXPECT_EQ(show(row), "<s>" + turns()) << row;
  }
  EXPECT_EQ(show(R"({"instruction": "Q", "input": "I", "output": 42})"), "<s>" + turns("Q\n\nI", "42"));
  EXPECT_EQ(show(R"({"question": "null", "answer": "007"})"), "<s>" + turns("null", "007"));
}

TEST_F(Shapes, ASystemColumnOpensTheChat) {
  const std::string expected = "<s><turn>system: S<end>\n" + turns();
  EXPECT_EQ(show(R"({"system": "S", "prompt": "Q", "completion": "A"})"), expected);
  EXPECT_EQ(show(R"({"system": "S", "messages": [{"role": "system", "content": "S"},
    {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})"),
            expected);
  EXPECT_EQ(show(R"({"system": "", "prompt": "Q", "completion": "A"})"), "<s>" + turns());
}

TEST_F(Shapes, BadRowsNameTheirLineAndField) {
  EXPECT_THAT(loading(std::string(kPair) + "\n" + R"({"prompt": "Q", "Completion": null, "text": "T"})"),
              refused_with(R"(d.jsonl:2: "Completion" is null)"));
  EXPECT_THAT(loading(R"({"prompt": "Q", "completion": {"a": 1}})"), refused_with(R"("completion" is an object)"));
  EXPECT_THAT(loading(R"({"question": "Q"})"), refused_with(R"("question" needs "answer")"));
  EXPECT_THAT(loading(R"({"a": 1, "b": 2})"), refused_with(R"("a", "b"; name the columns with --columns)"));
  EXPECT_THAT(loading(R"({"Text": "a", "TEXT": "b"})"), refused_with(R"(has both "Text" and "TEXT")"));
}

TEST_F(Shapes, ARowThatLostItsPromptIsNamed) {
  const std::string whole = R"({"instruction": "Q", "input": "I", "output": "A"})";
  EXPECT_THAT(log_of(loading(whole + "\n" + R"({"instruction": null, "input": "I", "output": "A"})")),
              HasSubstr("d.jsonl:2: this row is read as input + output, but the file's first as instruction + output"));
  EXPECT_THAT(loading(R"({"prompt": "", "completion": "A"})"), refused_with(R"(d.jsonl:1: "prompt" is empty)"));
  EXPECT_THAT(loading(R"({"prompt": "Q", "completion": " "})"), refused_with("d.jsonl:1: an answer is empty"));
  EXPECT_THAT(loading(R"({"answer": "A"})"), refused_with(R"("answer" needs "question")"));
  EXPECT_EQ(log_of([&] { load_sources({folder.write("a.json", whole), folder.write("b.json", kPair)}); }), "");
}

TEST_F(Shapes, ColumnsOverrideRecognition) {
  const std::string row = R"({"instruction": "X", "output": "Y", "Problem": "Q", "solution": "A"})";
  options.ignore_columns = "all";
  for (const char* columns : {"prompt=problem,completion=solution", " Question = problem, response = solution,"}) {
    options.columns = columns;
    EXPECT_EQ(show(row), "<s>" + turns());
  }
  options.columns = "text=solution";
  EXPECT_EQ(show(row), "<s>«A</s>»");
  options.columns = "prompt=output,completion=instruction";
  EXPECT_EQ(show(row), "<s>" + turns("Y", "X"));
  options.columns = "input=a,output=b";
  EXPECT_EQ(show(R"({"a": "Q", "b": "A", "prompt": "X"})"), "<s>" + turns());
}

TEST_F(Shapes, BadColumnsAreExplained) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"prompt", "is not KEY=COLUMN"},
      {"prompt=", "is not KEY=COLUMN"},
      {"promt=prompt", R"(unknown key "promt")"},
      {"prompt=a,question=b", "mean the same"},
      {"prompt=a,completion=a", "is given twice"},
      {"text=a,completion=b", "doesn't describe one shape"},
      {"prompt=prompt,completion=reply", R"(no column "reply", which --columns names; the row has "prompt")"},
      {"system=rules", R"(has a column "rules")"}};
  for (const auto& [columns, message] : cases) {
    options.columns = columns;
    EXPECT_THAT(loading(kPair), refused_with(message));
  }
}

TEST_F(Shapes, TokenRowsNeedNoTokenizerAndAreChecked) {
  options.vocabulary_size = 10;
  const auto labels = [&](const char* row) {
    return load_dataset({folder.write("d.jsonl", row)}, nullptr, options).examples[0].labels;
  };
  EXPECT_THAT(labels(R"({"input_ids": [4, 5, 9]})"), ElementsAre(-100, 5, 9));
  EXPECT_THAT(labels(R"({"input_ids": [4, 5, 6], "labels": [4, -100, 7]})"), ElementsAre(-100, -100, 7));
  EXPECT_THAT(labels(R"({"input_ids": [1, 4, 1, 1], "attention_mask": [0, 1, 1, 0]})"), ElementsAre(-100, 1));
  EXPECT_THAT([&] { labels(kPair); }, refused_with("no tokenizer"));
  EXPECT_THAT(loading(R"({"input_ids": [4, 10]})"), refused_with(R"("input_ids" holds 10)"));
  EXPECT_THAT(loading(R"({"input_ids": [4, -100]})"), refused_with(R"("input_ids" holds -100)"));
  EXPECT_THAT(loading(R"({"input_ids": [4, 4294967297]})"), refused_with(R"("input_ids"[1])"));
  EXPECT_THAT(loading(R"({"input_ids": [4, 1.5]})"), refused_with(R"("input_ids"[1])"));
  EXPECT_THAT(loading(R"({"input_ids": [4, 5], "labels": [4, -1]})"), refused_with(R"("labels" holds -1)"));
  EXPECT_THAT(loading(R"({"input_ids": [4, 5], "labels": [5]})"), refused_with("the same length"));
  EXPECT_THAT(loading(kPair), refused_with("the model's vocabulary has 10"));
}

TEST_F(Masks, ACompleteAnswerEndsInOneTrainedStopToken) {
  EXPECT_EQ(show(R"({"prompt": "Q", "completion": "A<end>"})"), "<s>" + turns());
  EXPECT_EQ(show(R"({"text": "<turn>T<end>\n"})"), "<s>«<turn>T<end>»");
  for (const bool adds_eos : {false, true}) {
    format = make_format(nullptr, adds_eos);
    EXPECT_EQ(show(kPair), "<s>Q«A</s>»");
    EXPECT_EQ(show(R"({"prompt": "Q</s>", "completion": "A</s>"})"), "<s>Q</s>«A</s>»");
    EXPECT_EQ(show(R"({"text": "T</s>\n"})"), "<s>«T</s>»");
    EXPECT_EQ(show(R"({"text": "T</s>"})"), "<s>«T</s>»");
  }
  format = make_format(
      "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
      "{% if add_generation_prompt %}assistant: {% endif %}");
  EXPECT_EQ(show(kPair), "user: Q\nassistant: «A</s>»");
}

TEST_F(Masks, ACutAnswerGetsNoStopToken) {
  format = make_format(nullptr);
  options.max_length = 4;
  const Dataset dataset = load(R"({"prompt": "Q", "completion": "AB"})" + std::string(kPair));
  EXPECT_THAT(shown(dataset), ElementsAre("<s>Q«AB»", "<s>Q«A</s>»"));
  EXPECT_EQ(summarize(dataset), "2 rows, 8 tokens (50% trained), longest 4; 1 cut at 4 tokens");
}

TEST_F(Masks, ThereIsOneBosInTrainingAndInPrompts) {
  const text::Chat chat{Json::array({{{"role", "user"}, {"content", "Q"}}})};
  EXPECT_EQ(format.tokenizer.decode(encode_prompt(format, chat)), "<s><turn>user: Q<end>\n<turn>assistant: ");
  EXPECT_EQ(show(R"({"text": "<s>T"})"), "<s>«T</s>»");
  format = make_format(nullptr, /*adds_eos=*/true);
  EXPECT_EQ(format.tokenizer.decode(encode_prompt(format, chat)), "<s>Q");
}

TEST_F(Masks, RowsWithNothingToLearnAreCountedAndAloneAreAnError) {
  format = make_format(nullptr);
  options.max_length = 16;
  const std::string long_prompt = Json{{"prompt", std::string(40, 'x')}, {"completion", "A"}}.dump();
  EXPECT_THAT(loading(long_prompt), refused_with("raise --max-length"));
  EXPECT_THAT(loading(R"({"input_ids": [5]})"), refused_with("nothing to learn"));
  const Dataset dataset = load(long_prompt + "\n" + kPair + R"({"text": ""})");
  EXPECT_THAT(listed(dataset.places()), ElementsAre(HasSubstr("d.jsonl:2")));
  EXPECT_THAT(summarize(dataset), HasSubstr("1 dropped, with no answer in the first 16 tokens; 1 skipped"));
}

TEST_F(Masks, NoTokenStraddlesTheEndOfThePrompt) {
  EXPECT_THAT(show(R"({"prompt": "Q", "completion": "hi"})"), HasSubstr("assistant: «hi<end>»"));
  format = make_format(nullptr);
  EXPECT_EQ(show(R"({"prompt": "Answer: ", "completion": "hi"})"), "<s>Answer: «hi</s>»");
}

TEST_F(Masks, WithNoTemplateAnAnswerStartsANewLineAndACompletionDoesNot) {
  format = make_format(nullptr);
  EXPECT_EQ(show(R"({"system": "S", "instruction": "Q", "output": "A"})"), "<s>S\n\nQ«\nA</s>»");
  EXPECT_EQ(show(R"({"question": "Q ", "answer": "A"})"), "<s>Q «A</s>»");
  EXPECT_EQ(show(R"({"prompt": "play", "completion": "ing"})"), "<s>play«ing</s>»");
  format.system = "S";
  EXPECT_EQ(show(kPair), "<s>S\n\nQ«A</s>»");
  EXPECT_EQ(format.tokenizer.decode(encode_prompt(format, {Json::array({{{"role", "user"}, {"content", "Q"}}})})),
            "<s>S\n\nQ");
}

TEST_F(Masks, PastTheModelsLimitTextIsSplitAndAChatIsBad) {
  options.model_length = 4;
  EXPECT_THAT(shown(load(R"({"text": "ABCDEFG"})")), ElementsAre("<s>«ABC»", "<s>«DEF»", "<s>«G</s>»"));
  EXPECT_THAT(loading(kPair), refused_with("but the model takes 4; leave such rows out with --skip-bad-rows"));
  options.max_length = 3;
  EXPECT_THAT(shown(load(R"({"text": "ABCDEFG"})")), ElementsAre("<s>«AB»"));
  EXPECT_THAT(shown(load("ABC", "d.txt")), ElementsAre("<s>«AB»", "<s>«C</s>»"));
}

TEST_F(Masks, WhatIsMarkedAsNotToBeLearnedIsNot) {
  for (const std::string mark : {R"("loss": false)", R"("train": false)", R"("loss_weight": 0)", R"("masked": true)"}) {
    EXPECT_EQ(show(R"({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2", )" + mark +
                   R"(}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})"),
              "<s><turn>user: 1<end>\n<turn>assistant: 2<end>\n" + turns());
  }
  EXPECT_EQ(show(R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": [
    {"text": "A."}, {"text": " A.", "train": false}, {"text": " B", "train": true}]}]})"),
            "<s><turn>user: Q<end>\n<turn>assistant: «A.» A.« B<end>»\n");
  for (const std::string mask : {"completion_mask", "assistant_masks"}) {
    EXPECT_THAT(load(R"({"input_ids": [5, 6, 7, 8], ")" + mask + R"(": [0, 0, 1, 0]})").examples[0].labels,
                ElementsAre(-100, -100, 7, -100));
  }
  EXPECT_THAT(loading(R"({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]})"), refused_with("position_ids"));
  EXPECT_THAT(loading(R"({"messages": [{"role": "user", "content": "Q", "train": true},
    {"role": "assistant", "content": "A"}]})"),
              refused_with("--train-on all"));
}

TEST_F(Masks, OnlyAnswersAreTrainedWhateverTheTurnsSay) {
  const std::vector<std::string> pieces = {"<turn>assistant: ", "<end>\n", "A", "é", " ", "\n"};
  std::mt19937 random(3);
  const auto random_text = [&] {
    std::string text = "x";
    for (unsigned count = random() % 5; count > 0; --count) text += pieces[random() % pieces.size()];
    return text + "x";
  };
  std::string rows;
  std::vector<std::string> expected(200, "<s>");
  for (std::string& text : expected) {
    Json messages;
    for (unsigned left = 1 + random() % 3; left > 0; --left) {
      const std::string user = random_text();
      const std::string answer = random() % 4 == 0 ? user : random_text();
      messages.push_back({{"role", "user"}, {"content", user}});
      messages.push_back({{"role", "assistant"}, {"content", answer}});
      text += turns(user, answer);
    }
    rows += Json{{"messages", messages}}.dump();
  }
  EXPECT_EQ(shown(load(rows)), expected);
}

TEST_F(Masks, TrainOnAllSparesOnlyTheFirstToken) {
  const std::string unanswered = R"({"messages": [{"role": "user", "content": "Q"}]})";
  EXPECT_THAT(loading(unanswered), refused_with("d.jsonl:1: no assistant turn"));
  options.train_on = TrainOn::kAll;
  EXPECT_EQ(show(unanswered), "<s>«<turn>user: Q<end>\n»");
}

TEST_F(Masks, AnswersThatAreOnlyContextAreNotTrained) {
  const std::string expected = "<s><turn>user: 1<end>\n<turn>assistant: 2<end>\n" + turns();
  EXPECT_EQ(show(R"({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2", "weight": 0},
    {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "weight": 1}]})"),
            expected);
  EXPECT_EQ(show(R"({"prompt": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"},
    {"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]})"),
            expected);
}

TEST_F(Dialects, OneChatReadsTheSameInEachDialect) {
  const Example plain =
      load(R"({"messages": [{"role": "user", "content": "QQ"}, {"role": "assistant", "content": "A"}]})").examples[0];
  for (const char* row :
       {R"({"conversations": [{"from": "human", "value": "QQ"}, {"from": "gpt", "value": "A"}]})",
        R"({"Messages": [{"Role": "User", "Content": "QQ"}, {"role": "model", "content": "A", "tool_calls": []}]})",
        R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}, "Q"]},
                            {"role": "assistant", "content": [{"text": "A"}], "tool_calls": null}], "tools": []})",
        R"({"contents": [{"role": "user", "parts": [{"text": "QQ"}]}, {"role": "model", "parts": [{"text": "A"}]}]})",
        R"({"conversation": [{"human": "QQ", "assistant": "A"}]})", R"({"query": "QQ", "response": "A"})",
        R"({"messages": "[{\"from\": \"user\", \"value\": \"QQ\"}, {\"from\": \"gpt\", \"value\": \"A\"}]"})"}) {
    EXPECT_EQ(show(row), "<s>" + turns("QQ")) << row;
    EXPECT_EQ(load(row).examples[0].ids, plain.ids) << row;
  }
}

TEST_F(Dialects, BadTurnsAreLocated) {
  const auto with_turn = [&](const std::string& turn) {
    return loading(R"({"messages": [{"from": "human", "value": "Q"}, )" + turn + "]}");
  };
  EXPECT_THAT(with_turn(R"({"from": "bot2", "value": "A"})"),
              refused_with(R"(d.jsonl:1: "messages" turn 2: unknown speaker "bot2")"));
  EXPECT_THAT(with_turn(R"({"role": "user", "content": [{"type": "image_url"}]})"),
              refused_with(R"(turn 2: content of type "image_url" is not supported)"));
  EXPECT_THAT(with_turn(R"({"role": "assistant", "content": null})"), refused_with(R"(turn 2: "content")"));
  EXPECT_THAT(with_turn(R"({"role": "assistant", "content": "A", "weight": 0.5})"), refused_with("must be 0 or 1"));
  EXPECT_THAT(with_turn(R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{x"}]})"),
              refused_with(R"(turn 2: "arguments": not valid JSON)"));
  EXPECT_THAT(with_turn("7"), refused_with("turn 2: is a number"));
}

TEST_F(Dialects, AChatNeedsATemplate) {
  format = make_format(nullptr);
  EXPECT_THAT(loading(R"({"messages": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]})"),
              refused_with("d.jsonl:1: this row is a chat, but the model has no chat template"));
}

TEST_F(Dialects, ToolCallsAreTrainedAndTheirResultsAreNot) {
  for (
      const std::string call :
      {R"({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"y": 1, "x": null}}}]})",
       R"({"role": "assistant", "content": null, "function_call": {"name": "f", "arguments": "{\"y\":1,\"x\":null}"}})",
       R"({"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"y": 1, "x": null}}}]})",
       R"({"role": "assistant", "content": [{"toolUse": {"name": "f", "input": {"y": 1, "x": null}}}]})",
       R"({"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"y": 1, "x": null}}]})",
       R"({"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"y\":1,\"x\":null}}"})"}) {
    EXPECT_EQ(show(R"({"tools": "[{\"name\": \"f\"}]", "messages": [{"role": "user", "content": "Q"}, )" + call +
                   R"(, {"role": "observation", "content": "R"}, {"role": "assistant", "content": "A"}]})"),
              R"(<s>tools:[{"type": "function", "function": {"name": "f"}}])" + turns("Q", R"(f{"y": 1, "x": null})") +
                  "<turn>tool: R<end>\n<turn>assistant: «A<end>»\n");
  }
}

TEST_F(Dialects, ArgumentsRenderAlikeAsObjectOrStringAndGainNoKeysFromOtherRows) {
  const auto row = [](const std::string& arguments) {
    return R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [)"
           R"({"function": {"name": "f", "arguments": )" +
           arguments + "}}]}]}\n";
  };
  const std::string with_x = "<s>" + turns("Q", R"(f{"x": 1})");
  EXPECT_THAT(shown(load(row(R"({"x":1})") + row(R"("{\"x\":1}")") + row(R"({"y":2})"))),
              ElementsAre(with_x, with_x, "<s>" + turns("Q", R"(f{"y": 2})")));
}

TEST_F(Dialects, WhereATemplateHasNoSystemTurnItOpensTheUsers) {
  format = make_format(
      "{% for m in messages if m.role != 'system' %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
      "{% if add_generation_prompt %}<turn>assistant: {% endif %}");
  EXPECT_EQ(show(R"({"system": "S", "prompt": "Q", "completion": "A"})"),
            "<turn>user: S\n\nQ<end><turn>assistant: «A<end>»");
}

// Mistral's template for v0.3 writes it only into a chat that ends with the user, and wants ids of nine characters.
TEST_F(Dialects, ASystemPromptThatMovesIsBeforeEachAnswerAndCallsGetIds) {
  format = make_format(
      "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[{{ messages[0].content ~ '/' "
      "if loop.last and messages[0].role == 'system' }}{{ m.content }}]{% elif m.role == 'tool' %}"
      "({{ m.content }} {{ m.tool_call_id }}){% else %}{{ m.content }}{% for c in m.tool_calls or [] %}"
      "{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.arguments | tojson }} {{ c.id }}{% endfor %}"
      "<end>{% endif %}{% endfor %}");
  EXPECT_THAT(shown(load(R"({"system": "S", "history": [["1", "2"]], "prompt": "Q", "completion": "A"})")),
              ElementsAre("[S/1]«2<end>»", "[1]2<end>[S/Q]«A<end>»"));
  EXPECT_EQ(
      show(R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": {"name": "f"}},
    {"from": "observation", "value": "R"}, {"from": "gpt", "value": "A"}]})"),
      "[Q]«{} call00001<end>»(R call00001)«A<end>»");
}

TEST_F(Dialects, ATemplateWithoutToolsDoesNotLoseThemSilently) {
  format = make_format(
      "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
      "{% if add_generation_prompt %}<turn>assistant: {% endif %}");
  EXPECT_THAT(loading(R"({"messages": [{"role": "user", "content": "Q"},
    {"role": "assistant", "tool_calls": [{"name": "f"}]}]})"),
              refused_with("leaves out a tool call"));
  EXPECT_THAT(loading(R"({"prompt": "Q", "completion": "A", "tools": [{"name": "find"}]})"),
              refused_with("--chat-template chatml"));
}

}  // namespace
}  // namespace graft::data
