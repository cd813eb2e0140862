// Which of a repository's files are taken for a split.
#include <algorithm>

#include "data/sources/remote.h"
#include "support/files.h"

namespace graft::data {
namespace {

using graft::testing::refused_with;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

hub::Selection data_files(const std::string& path, std::vector<std::string> paths, Split split = Split::kTrain,
                          const std::string& card = "") {
  std::ranges::sort(paths);
  return select_data_files({.kind = hub::RepoKind::kDataset, .name = "a/b", .path = path},
                           {.paths = paths, .read = [&](const std::string&) { return card; }}, split);
}

TEST(DataFiles, ValidationTakesTheHeldOutFiles) {
  const auto chosen = [](std::vector<std::string> paths) {
    return data_files("", std::move(paths), Split::kValidation).paths;
  };
  EXPECT_THAT(chosen({"train.jsonl", "test.jsonl", "dev/0.jsonl"}), ::testing::ElementsAre("dev/0.jsonl"));
  EXPECT_THAT(chosen({"train.jsonl", "test.jsonl"}), ::testing::ElementsAre("test.jsonl"));
}

TEST(DataFiles, AFolderGivesItsTrainingFiles) {
  const hub::Selection selection =
      data_files("", {"d/train_sft-0.parquet", "d/test_sft-0.parquet", "Train/0.json", "x.json"});
  EXPECT_THAT(selection.paths, ElementsAre("Train/0.json", "d/train_sft-0.parquet"));
  EXPECT_THAT(selection.note, HasSubstr("leaving out d/test_sft-0.parquet, x.json"));
  EXPECT_THAT(data_files("", {"latest.json", "dev1.json"}).paths, ElementsAre("latest.json"));
  EXPECT_THAT(data_files("", {"eval/train.json", "train/test.json"}).paths, ElementsAre("eval/train.json"));
  EXPECT_THAT(data_files("a", {"a/train.json", "ab/train.json"}).paths, ElementsAre("a/train.json"));
}

TEST(DataFiles, MetadataIsNotData) {
  EXPECT_THAT(data_files("", {"README.md", "dataset_infos.json", ".x/a.json", "a.ndjson"}).paths,
              ElementsAre("a.ndjson"));
  EXPECT_THAT([] { data_files("", {"a.png"}); }, refused_with("It holds a.png"));
  EXPECT_THAT([] { data_files("a.png", {"a.png"}); }, refused_with("not a data file"));
}

TEST(DataFiles, OneFormatOfASplitIsTaken) {
  EXPECT_THAT(data_files("", {"test.json", "train.csv.gz", "train.txt", "train.xlsx"}).paths,
              ElementsAre("train.csv.gz"));
  EXPECT_THAT(data_files("", {"README.txt", "a.txt"}).paths, ElementsAre("a.txt"));
  EXPECT_THAT(data_files("*.txt", {"a.json", "a.txt"}).paths, ElementsAre("a.txt"));
}

TEST(DataFiles, ACardWithAVastPathIsRefused) {
  const std::string card = "---\nconfigs:\n- data_files: [a/r*, " + std::string(5000, 'x') + "]\n---\n";
  const auto choose = [&] { data_files("", {"README.md", "a/rows.csv", "a/train.csv"}, Split::kTrain, card); };
  EXPECT_THAT(choose, refused_with("too long"));
}

TEST(DataFiles, OnlyNamesThatPlainlyMarkSplitsOrCopiesLeaveFilesOut) {
  using Names = std::vector<std::string>;
  // What is read, and what is left out.
  const std::vector<std::pair<Names, Names>> folders = {
      {{"dog-training.csv", "feeding.csv"}, {}},
      {{"billing.json", "training.json"}, {}},
      {{"billing.json", "testing.json"}, {}},
      {{"blood-test.json", "dev-tools.json", "faq.json", "train-tickets.json"}, {}},
      {{"staff-training/a.json", "staff.json"}, {}},
      {{"april.xlsx", "june.parquet", "may.csv"}, {}},
      {{"2023/rows.csv", "2024/rows.json"}, {}},
      {{"dog-training.csv", "feeding.csv"}, {"test.csv"}},
      {{"faq_train.csv"}, {"faq_test.csv"}},
      {{"faq.csv"}, {"faq_val.csv"}},
      {{"training_data.json"}, {"testing_data.json"}},
      {{"gsm_train.json"}, {"math_test.json"}},
      {{"train.json"}, {"all.json", "test_hard.json"}},
      {{"train/blood-test.json"}, {"test/staff-training.json"}},
      {{"data/train-00000-of-00001.parquet"}, {"data/train_extra-00000-of-00001.parquet", "train.csv", "images.zip"}},
      {{"jsonl/rows.jsonl"}, {"csv/rows.csv"}}};
  for (const auto& [read, left_out] : folders) {
    Names all = read;
    all.insert(all.end(), left_out.begin(), left_out.end());
    EXPECT_EQ(data_files("", all).paths, read);
  }
}

TEST(DataFiles, SeveralTrainSplitsAreListedAndNotJoined) {
  const std::vector<std::string> paths{"README.md", "d/test_a-00000-of-00001.csv", "d/train_a-00000-of-00001.csv",
                                       "d/train_b-00000-of-00001.csv"};
  const std::string card =
      "---\nconfigs:\n- data_files: [{split: train_a, path: d/train_a-*}, {split: train_b, path: d/train_b-*},\n"
      "               {split: test_a, path: d/test_a-*}]\n---\n";
  for (const std::string& text : {card, std::string()}) {
    EXPECT_THAT([&] { data_files("", paths, Split::kTrain, text); },
                refused_with("(train_a, train_b); name the files of one, as in 'hf://a/b/d/train_a-*'"));
    EXPECT_THAT(data_files("d/train_a-*", paths, Split::kTrain, text).paths, ElementsAre(paths[2]));
    EXPECT_THAT(data_files("", paths, Split::kValidation, text).paths, ElementsAre(paths[1]));
  }
}

TEST(DataFiles, TheCardDecidesUnlessAPathIsNamed) {
  const std::vector<std::string> paths{"README.md", "a/rows.csv", "a/train.csv"};
  const std::string card = "---\nconfigs:\n- data_files: a/r*\n---\n";
  EXPECT_THAT(data_files("", paths, Split::kTrain, card).paths, ElementsAre("a/rows.csv"));
  EXPECT_THAT(data_files("a", paths, Split::kTrain, card).paths, ElementsAre("a/train.csv"));
}

TEST(DataFiles, HeldOutFilesMustBeNamed) {
  EXPECT_THAT([] { data_files("", {"test.json"}); }, refused_with("hf://a/b/test.json"));
  EXPECT_THAT(data_files("test.json", {"test.json", "train.json"}).paths, ElementsAre("test.json"));
  EXPECT_THAT(data_files("test", {"test/0.json", "train/0.json"}).paths, ElementsAre("test/0.json"));
  EXPECT_THAT(data_files("*.json", {"test.json", "train.json"}).note, HasSubstr("validation files: test.json"));
}

TEST(DataFiles, Globs) {
  const std::vector<std::string> paths{"a.json", "d/b.json", "d/e/c.json"};
  EXPECT_THAT(data_files("*.json", paths).paths, ElementsAre("a.json"));
  EXPECT_THAT(data_files("**/[ac].json", paths).paths, ElementsAre("a.json", "d/e/c.json"));
  EXPECT_THAT(data_files("d/?", paths).paths, ElementsAre("d/e/c.json"));
  EXPECT_THAT([&] { data_files("z*", paths); }, refused_with("at z*"));
}

}  // namespace
}  // namespace graft::data
