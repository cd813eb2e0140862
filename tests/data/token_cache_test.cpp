#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <random>
#include <set>

#include "data/fixture.h"

namespace graft::data {
namespace {

class TokenCache : public DataTest {
 protected:
  TokenCache() {
    options.cache = folder.path() / "cache";
    use_template(kTemplate);
  }

  void use_template(const std::string& source) {
    model.write("chat_template.jinja", source);
    format = {text::Tokenizer::load(model.path()), text::read_template_files(model.path())};
    format.note_files_in(model.path());
  }

  // Smaller data isn't cached.
  static std::string padded(const std::string& rows) { return rows + std::string(1 << 20, ' '); }
  Dataset load_pair(std::string_view answer = "A") const {
    return load(padded(Json{{"prompt", "Q"}, {"completion", answer}}.dump()));
  }

  std::set<fs::path> cached() const {
    std::error_code missing;
    return {fs::directory_iterator(options.cache, missing), fs::directory_iterator()};
  }
  // A file that is written again gets another.
  static ino_t inode_of(const fs::path& path) {
    struct stat status{};
    EXPECT_EQ(stat(path.c_str(), &status), 0);
    return status.st_ino;
  }
  fs::path plant(char digit, const std::string& extension, uintmax_t bytes, int days_old) const {
    fs::create_directories(options.cache);
    fs::path path = options.cache / (std::string(32, digit) + extension);
    std::ofstream(path) << "";
    fs::resize_file(path, bytes);  // A hole, which takes no room.
    fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::days(days_old));
    return path;
  }
};

TEST_F(TokenCache, ALaterLoadSaysAndGivesTheSameUnderItsOwnFileNames) {
  options.skip_bad_rows = true;
  options.max_length = 40;
  const std::string table =
      padded(fmt::format("A title\nprompt,completion,context\ncafé,b,c\nd,{0},\n{0},e,\nf,,\n\"g\"h,i,\nj,k,\nj,k,\n",
                         std::string(50, 'x')));
  const auto all_about = [&](const std::string& name) {
    std::string all;
    const std::string log = log_of([&] {
      const Dataset dataset = load_sources({folder.write(name + ".csv", table), folder.write(name + ".jsonl", ""),
                                            folder.write(name + ".json", R"({"text": " "})")});
      all = report(dataset) + Json{shown(dataset), listed(dataset.places()), listed(dataset.bad)}.dump();
    });
    return log + all;
  };
  const std::string fresh = all_about("first");
  for (const char* part : {"first.csv:2: taking this for the header", "1 cut", "1 dropped", "1 skipped, with nothing",
                           "2 skipped as bad", "first.jsonl: has no rows", "duplicates: 1"}) {
    EXPECT_THAT(fresh, HasSubstr(part));
  }
  ASSERT_EQ(cached().size(), 1);
  const fs::path file = *cached().begin();
  const ino_t written = inode_of(file);
  EXPECT_EQ(all_about("first"), fresh);
  const std::string moved = all_about("moved");
  EXPECT_THAT(cached(), ElementsAre(file));
  EXPECT_EQ(inode_of(file), written);
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::status(options.cache).permissions(), fs::perms::owner_all);

  options.cache.clear();
  EXPECT_EQ(all_about("moved"), moved);
}

TEST_F(TokenCache, WhateverCouldChangeTheTokensMakesAnotherFile) {
  const std::vector<std::function<void()>> changes = {
      [] {},
      [&] { options.max_length = 100; },
      [&] { options.ignore_columns = "all"; },
      [&] { options.train_on = TrainOn::kAll; },
      [&] { options.columns = "prompt=completion,completion=prompt"; },
      [&] { options.vocabulary_size = 1000; },
      [&] { options.skip_bad_rows = true; },
      [&] { use_template(std::string("!") + kTemplate); },
      [&] { make_format(nullptr, /*adds_eos=*/true), use_template(kTemplate); },
      [&] { model.write("tokenizer_config.json", R"({"eos_token": "<end>"})"), use_template(kTemplate); },
      [&] { model.write("config.json", "{}"), use_template(kTemplate); }};
  for (size_t change = 0; change < changes.size(); ++change) {
    changes[change]();
    load_pair();
    EXPECT_EQ(cached().size(), change + 1);
  }
  options.threads = 3;
  load_pair();
  EXPECT_EQ(cached().size(), changes.size());
}

TEST_F(TokenCache, AnEditIsSeenThoughSizeAndTimeAreTheSame) {
  load_pair("A");
  const fs::path path = folder.path() / "d.jsonl";
  const auto time = fs::last_write_time(path);
  folder.write("d.jsonl", padded(R"({"prompt":"Q","completion":"B"})"));
  fs::last_write_time(path, time);
  EXPECT_THAT(shown(load_sources({path})), ElementsAre(HasSubstr("«B")));
}

TEST_F(TokenCache, TheSameBytesInAnotherFormatAreOtherData) {
  EXPECT_EQ(load(padded("text\na\n"), "d.csv").examples.size(), 1);
  EXPECT_THAT(shown(load(padded("text\na\n"), "d.txt")).at(0), HasSubstr("text\na"));
}

TEST_F(TokenCache, ATemplateThatWritesTheTimeIsNeverCached) {
  use_template(std::string("{{ strftime_now('%-H') }}") + kTemplate);
  load_pair();
  EXPECT_TRUE(cached().empty());
  use_template(std::string("{%if true%}{{ strftime_now('%d %b %Y') }}{%set a = 1%}{%endif%}") + kTemplate);
  load_pair();
  EXPECT_EQ(cached().size(), 1);
}

TEST_F(TokenCache, SmallAndRefusedDataLeaveNothing) {
  load(R"({"text": "a"})");
  EXPECT_FALSE(fs::exists(options.cache));
  EXPECT_THAT(loading(padded("{\"text\": \"a\"}\n{\"other\": 1}")), refused_with("d.jsonl:2"));
  EXPECT_TRUE(cached().empty());
}

TEST_F(TokenCache, ADamagedFileIsWrittenAgain) {
  const std::vector<std::string> rows = shown(load_pair());
  const fs::path file = *cached().begin();
  const std::string whole = read_file(file);
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  std::string other_version = whole;
  ++other_version.at(whole.find(std::to_string(kTokenFileVersion)));
  for (const std::string& damaged : {flipped, other_version, whole.substr(0, whole.size() - 1), std::string()}) {
    std::ofstream(file) << damaged;
    EXPECT_EQ(shown(load_pair()), rows);
    EXPECT_EQ(read_file(file), whole);
  }
}

TEST_F(TokenCache, NoChangedBitOrLengthPassesTheCheck) {
  options.cache.clear();
  const TokenFileLabel label{"key", {"d.jsonl"}};
  const fs::path path = folder.write("tokens", "");
  TokenWriter writer({Descriptor(open(path.c_str(), O_RDWR)), folder.path(), ""}, label);
  writer.add_row({{4, 5, 6}, {kIgnored, 5, 7}}, /*was_cut=*/true, "d.jsonl:1");
  writer.add_text(Entry::kWarning, "d.jsonl: a doubt");
  std::move(writer).finish();
  const auto passes = [&](const std::string& bytes, const TokenFileLabel& expected) {
    Spool spool;
    spool.write(bytes);
    return TokenFile(std::move(spool).finish(), expected).check().has_value();
  };
  const std::string whole = read_file(path);
  EXPECT_TRUE(passes(whole, label));
  EXPECT_FALSE(passes(whole, {"yek", label.files}));
  EXPECT_FALSE(passes(whole + "0", label));
  for (size_t at = 0; at < whole.size(); ++at) {
    EXPECT_FALSE(passes(whole.substr(0, at), label)) << at;
    for (int bit = 0; bit < 8; ++bit) {
      std::string damaged = whole;
      damaged[at] ^= 1 << bit;
      EXPECT_FALSE(passes(damaged, label)) << at << " " << bit;
    }
  }
}

TEST(TokenFile, GivesBackWhatWasWrittenInAnyOrder) {
  std::mt19937 random(1);
  std::vector<Example> examples(300);
  TokenWriter writer;
  for (size_t row = 0; row < examples.size(); ++row) {
    Example& example = examples[row];
    const size_t size =
        1 + random() % (row % 4 == 0 ? 30'000 : 30);  // Beyond a block, and in all beyond memory's share.
    for (size_t at = 0; at < size; ++at) {
      const int32_t id = std::array<int32_t, 3>{0, INT32_MAX, static_cast<int32_t>(random() % 1000)}[random() % 3];
      example.ids.push_back(id);
      example.labels.push_back(at > 0 && random() % 2 == 0 ? kIgnored : row % 3 == 0 ? 7 : id);
    }
    writer.add_row(example, /*was_cut=*/false, std::to_string(row));
  }
  const Dataset dataset = Dataset::written_by(std::move(writer), 0);
  ASSERT_EQ(dataset.examples.size(), examples.size());
  for (int read = 0; read < 1000; ++read) {
    const size_t row = random() % examples.size();
    ASSERT_EQ(dataset.examples[row].ids, examples[row].ids);
    ASSERT_EQ(dataset.examples[row].labels, examples[row].labels);
    ASSERT_EQ(dataset.places()[row], std::to_string(row));
  }
}

TEST_F(TokenCache, OldAndSurplusFilesGoButNotThoseInUseOrOthersFiles) {
  constexpr uintmax_t kGiB = 1 << 30;
  const Dataset in_use = load_pair("in use");
  const fs::path used = *cached().begin();
  fs::last_write_time(used, fs::file_time_type::clock::now() - std::chrono::days(99));
  const std::vector<fs::path> kept = {used,
                                      plant('1', ".tokens", 6 * kGiB, 1),
                                      plant('2', ".tokens", 10, 29),
                                      plant('3', ".txt", 10, 99),
                                      plant('x', ".tokens", 10, 99),
                                      plant('4', ".partialABCDEF", 10, 0)};
  const std::vector<fs::path> gone = {plant('5', ".tokens", 6 * kGiB, 2), plant('6', ".tokens", 10, 31),
                                      plant('7', ".partialABCDEF", 10, 0), plant('7', ".lock", 0, 0)};
  const File being_written(kept.back(), O_RDONLY);
  ASSERT_TRUE(being_written.try_lock());
  load_pair();
  for (const fs::path& path : kept) EXPECT_TRUE(fs::exists(path)) << path;
  for (const fs::path& path : gone) EXPECT_FALSE(fs::exists(path)) << path;

  fs::remove_all(options.cache);
  EXPECT_THAT(shown(in_use), ElementsAre(HasSubstr("in use")));
}

TEST_F(TokenCache, AFolderThatCannotBeMadeCostsOneWarning) {
  options.cache = folder.write("file", "") / "cache";
  const std::string log = log_of([&] { EXPECT_THAT(shown(load_pair()), ElementsAre(HasSubstr("«A"))); });
  EXPECT_THAT(log, HasSubstr("aren't kept for the next run; set GRAFT_TOKEN_CACHE"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
}

}  // namespace
}  // namespace graft::data
