#include "data/fixture.h"

namespace graft::data {
namespace {

using BadRows = DataTest;
using Report = DataTest;

TEST_F(BadRows, GoodDataIsKeptAsItIsAndANullAnswerIsLocatedOrCounted) {
  format = make_format(nullptr);
  const std::string json =
      "\xEF\xBB\xBF{\"id\": 1, \"instruction\": \"null\", \"input\": null, \"output\": \"NA\"}\r\n"
      "{\"id\": \"a\", \"instruction\": \"007\", \"input\": \"I\", \"output\": \"one\\ntwo\"}\r\n\r\n"
      "{\"id\": 3, \"instruction\": \"Q\", \"input\": null, \"output\": null}\r\n";
  const std::string csv =
      "\xEF\xBB\xBFinstruction,id,input,output\r\nnull,1,,NA\r\n007,a,I,\"one\r\ntwo\"\r\nQ,3,,\r\n";
  for (const auto& [text, name, place] : {std::tuple(json, "d.jsonl", ":4"), std::tuple(csv, "d.csv", ":5")}) {
    const std::string error = fmt::format("{}{}: \"output\" is null", name, place);
    options.skip_bad_rows = false;
    EXPECT_THAT(loading(text, name), refused_with(error));
    options.skip_bad_rows = true;
    const Dataset dataset = load(text, name);
    EXPECT_THAT(shown(dataset), ElementsAre("<s>null«\nNA</s>»", "<s>007\n\nI«\none\ntwo</s>»"));
    EXPECT_THAT(listed(dataset.bad), ElementsAre(HasSubstr(error)));
    EXPECT_THAT(summarize(dataset), HasSubstr("; 1 skipped as bad"));
  }
}

TEST_F(BadRows, ALineOfJsonCutAnywhereCostsOnlyItself) {
  options.skip_bad_rows = true;
  const std::string row = R"({"more": [{"a": "\"}"}, 1], "text": "b"})";
  for (size_t size = 1; size < row.size(); ++size) {
    const std::string cut = row.substr(0, size) + "\n";
    const Dataset dataset =
        load(fmt::format("{0}{{\"text\": 1}}\n{0}{0}{{\"text\": 2}}\nwords\n{{\"text\": 3}}\n{0}", cut));
    ASSERT_THAT(shown(dataset), ElementsAre("<s>«1</s>»", "<s>«2</s>»", "<s>«3</s>»")) << cut;
    ASSERT_THAT(listed(dataset.bad),
                ElementsAre(HasSubstr("d.jsonl:1: "), HasSubstr("d.jsonl:3: "), HasSubstr("d.jsonl:4: "),
                            HasSubstr("d.jsonl:6: "), HasSubstr("d.jsonl:8: ")))
        << cut;
  }
}

TEST_F(BadRows, TheyAreListedInOrderWhateverTheThreads) {
  options.skip_bad_rows = true;
  options.threads = 4;
  std::string text = "messages,text\n";
  for (int group = 0; group < 100; ++group) text += "a,\n\"a\"b,c\n,good\n,a,b\n";
  const Dataset dataset = load(text, "d.csv");
  EXPECT_EQ(dataset.examples.size(), 100);
  ASSERT_EQ(dataset.bad.size(), 300);
  for (int row = 0; row < 300; ++row) {
    EXPECT_THAT(dataset.bad[row], HasSubstr(fmt::format("d.csv:{}: ", 2 + row / 3 * 4 + (row % 3 == 2 ? 3 : row % 3))));
  }
}

TEST_F(BadRows, DamageThatHidesOtherRowsIsNotSkipped) {
  options.skip_bad_rows = true;
  EXPECT_THAT(loading(R"([{"text": "a"}, {"text": "b", {"text": "c"}])"), refused_with("(row 2): not valid JSON"));
  EXPECT_THAT(loading("{\"text\": \"a\"\n {\"text\": \"b\"}\n{\"text\": \"c\"}"), refused_with("d.jsonl:1: "));
  EXPECT_THAT(loading("{\"other\": 1}"), refused_with("no row is left after skipping the bad ones"));
}

TEST_F(Report, GivesLengthsLossesDuplicatesAndSharedRows) {
  format = make_format(nullptr);
  options.max_length = 6;
  const Dataset training = load("prompt,completion\na,b\nc,dd\na,b\ne,fffffff\ngggggg,i\n", "t.csv");
  const Dataset validation = load("prompt,completion\nc,dd\ne,x\nz,b\n", "v.csv");
  std::string text = report(training) + report_overlap(training, validation);
  const std::string prefix = (folder.path() / "").string();
  for (size_t at = 0; (at = text.find(prefix)) != std::string::npos;) text.erase(at, prefix.size());
  EXPECT_EQ(text,
            "4 rows, 19 tokens (58% trained), longest 6; 1 cut at 6 tokens; 1 dropped, with no answer in the first 6 "
            "tokens\n"
            "  tokens in a row: least 4, median 4, 90% within 6, 99% within 6, most 6\n"
            "  trained in a row: least 2, median 2, 90% within 4, 99% within 4, most 4\n"
            "  cut: 1 (t.csv:5)\n"
            "  dropped: 1 (t.csv:6)\n"
            "  duplicates: 1 (t.csv:4 = t.csv:2)\n"
            "  also in the training data: 1 (v.csv:2 = t.csv:3)\n"
            "  with a training row's prompt, and another answer: 1 (v.csv:3 = t.csv:5)\n");
}

}  // namespace
}  // namespace graft::data
