#include <algorithm>
#include <random>

#include "data/fixture.h"

namespace graft::data {
namespace {

using Reading = DataTest;

// Rich in what could mislead a scanner.
Json random_value(std::mt19937& random, int depth) {
  const auto random_text = [&] {
    const std::vector<std::string> pieces = {"\"", "\\", "{", "}", "[", "]", ",", "\n", "NaN", "é", "😀", "a"};
    std::string text;
    for (unsigned count = random() % 6; count > 0; --count) text += pieces[random() % pieces.size()];
    return text;
  };
  const unsigned kind = depth == 0 ? 0 : depth == 3 ? 2 + random() % 3 : random() % 5;
  if (kind == 2) return random() % 2 == 0 ? Json() : Json(static_cast<int32_t>(random()) / 4.0);
  if (kind > 2) return random_text();
  Json value = kind == 0 ? Json::object() : Json::array();
  for (unsigned count = random() % 4; count > 0; --count) {
    (kind == 0 ? value[random_text()] : value.emplace_back()) = random_value(random, depth + 1);
  }
  return value;
}

TEST_F(Reading, AnyRowsComeBackFromEveryLayout) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<Json> rows(random() % 6);
    std::string lines = "\xEF\xBB\xBF";
    std::string indented;
    for (Json& row : rows) {
      row = random_value(random, 0);
      lines += row.dump(-1, ' ', /*ensure_ascii=*/trial % 2 == 0) + (random() % 2 == 0 ? "\r\n" : "\n \n");
      indented += row.dump(2);
    }
    for (const std::string& text : {lines, indented, Json(rows).dump(), Json(rows).dump(1)}) {
      ASSERT_EQ(read_rows(folder.path() / (trial % 2 == 0 ? "d.json" : "d.jsonl"), text), rows) << text;
    }
  }
}

TEST_F(Reading, ADamagedListIsRefusedOrReadAsAnotherParserReadsIt) {
  std::mt19937 random(2);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string text = Json::array({random_value(random, 0), random_value(random, 0)}).dump();
    text[random() % text.size()] = std::string_view("\"\\{}[],:\n\xFF")[random() % 10];
    const Json expected = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    try {
      const Json rows = read_rows(folder.path() / "d.json", text);
      EXPECT_TRUE(expected.is_discarded() || rows == expected) << text;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), HasSubstr("d.json"));
      ++refused;
    }
  }
  EXPECT_GT(refused, 150);
}

TEST_F(Reading, Utf16IsReadInBothByteOrders) {
  std::string little;
  std::string big;
  for (const char16_t unit : std::u16string_view(u"\uFEFF{\"text\": \"é😀\"}\r\n")) {
    little += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
    big += {static_cast<char>(unit >> 8), static_cast<char>(unit)};
  }
  EXPECT_EQ(show(little), "<s>«é😀</s>»");
  EXPECT_EQ(show(big), "<s>«é😀</s>»");
  EXPECT_THAT(loading(little + "x"), refused_with("d.jsonl:2: not valid UTF-16"));
}

TEST_F(Reading, UnusedColumnsOfAnyTypeChangeNothing) {
  const Dataset dataset = load(R"({"id": 1, "text": "NaN"}
    {"id": "a", "text": "NaN"}
    {"id": 123456789012345678901234567890, "score": NaN, "text": "NaN", "meta": [-Infinity, {"text": 1}]})");
  EXPECT_EQ(shown(dataset), std::vector<std::string>(3, "<s>«NaN</s>»"));
}

TEST_F(Reading, PlacesGiveTheLineAndInAListTheRow) {
  using ::testing::EndsWith;
  EXPECT_THAT(listed(load("\n{\"text\":\"a\"}\r\n\r\n{\"text\":\"b\\n\"}").places()),
              ElementsAre(EndsWith("d.jsonl:2"), EndsWith("d.jsonl:4")));
  EXPECT_THAT(listed(load("[{\n\"text\":\"a\"\n}, {\"text\":\"b\"}]", "d.json").places()),
              ElementsAre(EndsWith("d.json:1 (row 1)"), EndsWith("d.json:3 (row 2)")));
}

TEST_F(Reading, BrokenJsonIsLocated) {
  const std::string good = "{\"text\": \"a\"}\n";
  EXPECT_THAT(loading(good + "{\"text\": \"a\"\n" + good), refused_with("d.jsonl:2: not valid JSON"));
  EXPECT_THAT(loading(good + "{\"text\": \"a}\n" + good), refused_with("d.jsonl:2: not valid JSON"));
  EXPECT_THAT(loading(good + "{\"text\": \"caf\xE9 x\"}"), refused_with("save the file as UTF-8"));
  EXPECT_THAT(loading(good + "42"), refused_with("d.jsonl:2: expected a row"));
  EXPECT_THAT(loading("[{\n\"id\": 1,\n\"text\": oops}]"), refused_with("(row 1): not valid JSON on line 3"));
  EXPECT_THAT(loading("[" + good), refused_with("cut short"));
  EXPECT_THAT(loading("{\"text\":" + std::string(100000, '[')), refused_with("nested more than"));
  EXPECT_THAT(loading(" \n"), refused_with("d.jsonl: has no rows"));
}

TEST_F(Reading, ThreadsChangeNeitherTheOrderNorTheFirstError) {
  std::string rows;
  for (int row = 0; row < 639; ++row) rows += fmt::format("{{\"text\": {}}}\n", row);
  const Dataset alone = load(rows);
  options.threads = 4;
  EXPECT_EQ(shown(load(rows)), shown(alone));
  EXPECT_EQ(shown(alone).back(), "<s>«638</s>»");
  for (int trial = 0; trial < 10; ++trial) {
    EXPECT_THAT(loading(rows + "{\"text\": null}\n{\"text\": []}\n{broken"), refused_with("d.jsonl:640: \"text\""));
  }
  EXPECT_THAT(loading("{\"text\": null}\n{broken"), refused_with("d.jsonl:1: \"text\""));
}

TEST_F(Reading, OtherFormatsAreRefusedByName) {
  EXPECT_THAT(loading("\xD0\xCF\x11\xE0", "d.xls"), refused_with("d.xls: is an old .xls workbook"));
  EXPECT_THAT([&] { load_sources({folder.path()}); }, refused_with("It holds d.xls"));
  EXPECT_THAT(loading("Some words", "d.doc"), refused_with("name it .csv or .txt"));
  EXPECT_THAT(loading("<!doctype html>", "d.csv"), refused_with("is a web page"));
  EXPECT_THAT(loading("\x1F\x8B\x08", "d.jsonl.gz"), refused_with("can't be unpacked as gzip"));
  EXPECT_THAT(loading("PK\x03\x04", "d.xlsx"), refused_with("can't be read as xlsx"));
  EXPECT_THAT(loading("ARROW1", "d.arrow"), refused_with("can't be read as Arrow"));
  EXPECT_THAT(loading("version https://git-lfs.github.com/spec/v1\n", "d.parquet"), refused_with("git lfs pull"));
  EXPECT_THAT(loading("PAR1 and no more", "d.parquet"), refused_with("d.parquet: can't be read as Parquet"));
  EXPECT_THAT([&] { load_sources({"gs://bucket/key"}); }, refused_with("gs:// addresses are not supported"));
}

TEST_F(Reading, PlainTextIsOneRowWithPlainLineEnds) {
  EXPECT_THAT(shown(load("\xEF\xBB\xBF[Scene] one\r\n \r\n\xEF\xBB\xBF text, \"two\"\rthree", "d.txt")),
              ElementsAre("<s>«[Scene] one\n \n text, \"two\"\nthree</s>»"));
  EXPECT_THAT(shown(load("Text\nInput, output", "d.txt")), ElementsAre("<s>«Text\nInput, output</s>»"));
}

TEST_F(Reading, MisnamedFilesAreReadByTheirContent) {
  for (const char* name : {"d.txt", "d.csv", "d.jsonl", "d"}) {
    for (const char* text : {R"([{"text": "a"}])", "id\ttext\n1\ta\n"}) {
      EXPECT_THAT(shown(load(text, name)), ElementsAre("<s>«a</s>»")) << name << text;
    }
  }
}

class Sources : public DataTest {
 protected:
  void make(const std::vector<std::string>& names) {
    for (const std::string& name : names) folder.write(name, "");
  }
  std::vector<std::string> find(const std::string& source, Split split = Split::kTrain) const {
    std::vector<std::string> names;
    for (const fs::path& file : find_files({folder.path() / source}, split)) {
      names.push_back(file.lexically_relative(folder.path()));
    }
    return names;
  }
};

TEST_F(Sources, AFolderGivesItsDataFilesInOrder) {
  make({"b.jsonl", "a.JSON", "more/latest.parquet", "README.md", "dataset_info.json", ".cache/c.json", "._a.json"});
  EXPECT_THAT(find(""), ElementsAre("a.JSON", "b.jsonl", "more/latest.parquet"));
}

TEST_F(Sources, AFolderOfSplitsGivesOneSplitAndSaysSo) {
  make({"test/train-0.json", "test/train/1.json", "test/test-0.json", "test/dev.json"});
  EXPECT_THAT(log_of([&] { EXPECT_THAT(find("test"), ElementsAre("test/train/1.json", "test/train-0.json")); }),
              HasSubstr("leaving out dev.json, test-0.json"));
  EXPECT_THAT(find("test", Split::kValidation), ElementsAre("test/dev.json"));
  EXPECT_EQ(find("test/*.json").size(), 3);
}

TEST_F(Sources, AFolderGivesOneOfEachSetOfCopiesAndSaysSo) {
  make({"a.jsonl", "a.jsonl.gz", "a.xls", "b.JSON.zst", "a.csv", "c.csv", "notes.txt", "story.txt"});
  EXPECT_THAT(log_of([&] { EXPECT_THAT(find(""), ElementsAre("a.jsonl", "b.JSON.zst", "c.csv", "story.txt")); }),
              HasSubstr("leaving out a.csv, a.jsonl.gz;"));
  make({"d.xls"});
  EXPECT_THAT([&] { find(""); }, refused_with("the format of d.xls is not supported"));
  EXPECT_EQ(find("**/*.csv").size(), 2);
}

TEST_F(Sources, TheSplitIsChosenBeforeTheFormat) {
  make({"train.xlsx", "~$train.xlsx", "test.jsonl"});
  EXPECT_THAT(find(""), ElementsAre("train.xlsx"));
}

TEST_F(Sources, AFolderThatDatasetsSavedGivesItsSplits) {
  make({"dataset_dict.json", "train/state.json", "train/dataset_info.json", "train/data-00000-of-00001.arrow",
        "train/cache-0a1b.arrow", "test/state.json", "test/data-00000-of-00001.arrow"});
  EXPECT_THAT(find(""), ElementsAre("train/data-00000-of-00001.arrow"));
  EXPECT_THAT(find("", Split::kValidation), ElementsAre("test/data-00000-of-00001.arrow"));
}

TEST_F(Sources, ADataCardSaysWhichFilesMakeASplit) {
  make({"a.csv", "b/1.csv", "holdout.csv", "other/test.csv", "other/train.csv"});
  const auto write_card = [&](const std::string& configs) {
    std::ofstream(folder.path() / "README.md") << "---\r\nconfigs: [" + configs + "]\r\n---\r\n# Title: {";
  };
  const std::string other = "{config_name: other, data_dir: other}";
  const std::string splits =
      "data_files: [{split: train, path: [./a.csv, 'b/**']}, {split: train_more, path: 'other/*'},"
      "             {split: test, path: holdout.csv}]";
  for (const char* mark : {"config_name: default", "config_name: x, default: true"}) {
    write_card(fmt::format("{}, {{{}, {}}}", other, mark, splits));
    EXPECT_THAT(find(""), ElementsAre("a.csv", "b/1.csv"));
    EXPECT_THAT(find("", Split::kValidation), ElementsAre("holdout.csv"));
  }
  write_card(other);
  EXPECT_THAT(find("", Split::kValidation), ElementsAre("other/test.csv"));
  write_card(other + ", {config_name: x}");
  EXPECT_THAT([&] { find(""); }, refused_with("lists several data sets (other, x) and no default"));
  for (const char* broken : {"{", "{data_files: [{path: a.csv}]}", "words"}) {
    write_card(broken);
    EXPECT_THAT([&] { find(""); }, refused_with("the configs at the top of README.md can't be read"));
  }
}

TEST_F(Sources, AnExistingNameIsNotAPattern) {
  make({"a[1].json", "a1.json", "a2.json", "x/y/a3.json"});
  EXPECT_THAT(find("a[1].json"), ElementsAre("a[1].json"));
  EXPECT_THAT(find("a[12].json"), ElementsAre("a1.json", "a2.json"));
  EXPECT_THAT(find("**/a?.json"), ElementsAre("a1.json", "a2.json", "x/y/a3.json"));
  EXPECT_THAT([&] { find("b*.json"); }, refused_with("no file matches"));
  EXPECT_THAT([&] { find("b.json"); }, refused_with("b.json: no such file"));
}

}  // namespace
}  // namespace graft::data
