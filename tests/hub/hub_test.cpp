#include <rapidcheck.h>

#include <algorithm>

#include "hub/address.h"
#include "hub/listing.h"
#include "hub/selection.h"
#include "support/files.h"

namespace graft::hub {
namespace {

using graft::testing::refused_with;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <class Property>
void check_seeded(Property property) {
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{},
                                                rc::detail::TestParams{.seed = 1, .maxSuccess = 2000});
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << result;
}

std::string text_of(const std::vector<std::string>& pieces) {
  std::string text;
  for (int count = *rc::gen::inRange(0, 9); count > 0; --count) text += *rc::gen::elementOf(pieces);
  return text;
}

std::string parsed(std::string_view text, RepoKind kind) {
  const auto address = parse_address(text, kind);
  return address ? address->name + " " + address->revision + " " + address->path : "refused";
}

Selection data_files(const std::string& path, std::vector<std::string> paths, Split split = Split::kTrain,
                     const std::string& card = "") {
  std::ranges::sort(paths);
  return select_data_files({.kind = RepoKind::kDataset, .name = "a/b", .path = path},
                           {.paths = paths, .read = [&](const std::string&) { return card; }}, split);
}

TEST(DataFiles, ValidationTakesTheHeldOutFiles) {
  const auto chosen = [](std::vector<std::string> paths) {
    return data_files("", std::move(paths), Split::kValidation).paths;
  };
  EXPECT_THAT(chosen({"train.jsonl", "test.jsonl", "dev/0.jsonl"}), ::testing::ElementsAre("dev/0.jsonl"));
  EXPECT_THAT(chosen({"train.jsonl", "test.jsonl"}), ::testing::ElementsAre("test.jsonl"));
}

TEST(Address, ReadsModels) {
  EXPECT_EQ(parsed("a/b-1.5", RepoKind::kModel), "a/b-1.5 main ");
  EXPECT_EQ(parsed("a/b@feature/x", RepoKind::kModel), "a/b feature/x ");
  for (const char* text :
       {"", "a", "a/", "/a/b", "./a", "../a", "~/a", "a/b/c", "a/b@", "a/b@../x", "a--b/c", "a/b c"}) {
    EXPECT_EQ(parsed(text, RepoKind::kModel), "refused") << text;
  }
}

TEST(Address, ReadsDataSets) {
  EXPECT_EQ(parsed("datasets/a/b/x/", RepoKind::kDataset), "a/b main x");
  EXPECT_EQ(parsed("a/b@v1/x/*.json", RepoKind::kDataset), "a/b v1 x/*.json");
  EXPECT_EQ(parsed("a/b@refs/convert/parquet/x", RepoKind::kDataset), "a/b refs/convert/parquet x");
  EXPECT_EQ(parsed("a/b@f%2Fg/x@y", RepoKind::kDataset), "a/b f/g x@y");
  EXPECT_EQ(parsed("a/b@..%2Fg", RepoKind::kDataset), "refused");
}

TEST(Address, NothingAcceptedLeavesItsFolder) {
  check_seeded([] {
    const auto address =
        parse_address("a/b" + text_of({"/", "@", "..", ".", "x", "%2F", "refs/pr/"}), RepoKind::kDataset);
    if (!address) return;
    for (const std::string& part : {address->name, address->revision, address->path}) {
      const fs::path joined = fs::path("/cache") / part;
      RC_ASSERT(joined.string().starts_with("/cache/"));
      RC_ASSERT(joined.lexically_normal().string() == joined.string());
    }
  });
}

TEST(Listing, DamagedTextIsSoundOrRefused) {
  const std::string stored = format_stored_listing({{"x/a.json", {.size = 3, .git_sha1 = std::string(40, 'a')}}});
  ASSERT_EQ(parse_stored_listing(stored)->at("x/a.json").size, 3);
  check_seeded([&] {
    std::string text = stored;
    const size_t start = *rc::gen::inRange<size_t>(0, text.size());
    text.replace(start, *rc::gen::inRange(0, 4), text_of({"/", "..", "-", "\"", "[", "null"}));
    for (const auto& [path, entry] : parse_stored_listing(text).value_or(Listing{})) {
      RC_ASSERT(!(fs::path("cache") / path).lexically_normal().lexically_relative("cache").string().starts_with("../"));
      RC_ASSERT(!path.starts_with('/'));
      RC_ASSERT(entry.blob() == std::string(40, 'a'));
      RC_ASSERT(entry.size >= 0);
    }
  });
}

TEST(DataFiles, AFolderGivesItsTrainingFiles) {
  const Selection selection =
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
}  // namespace graft::hub
