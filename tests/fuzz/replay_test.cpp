// The fuzz targets without libFuzzer: their seeds, and seeded mutations of them.
#include <random>

#include "fuzz/target.h"
#include "support/files.h"

namespace graft::fuzz {
namespace {

std::string mutated(const Target& target, std::mt19937& random) {
  const auto any_of = [&](const std::vector<std::string>& all) { return all[random() % all.size()]; };
  std::string input = any_of(target.seeds);
  for (auto changes = 1 + random() % 2; changes > 0; --changes) {
    const std::string other = any_of(target.seeds);
    const std::string scraps[] = {"", any_of(target.words), other.substr(random() % other.size(), 1 + random() % 12),
                                  std::string(1, static_cast<char>(random())), std::to_string(random() % 10)};
    const std::string& scrap = scraps[random() % std::size(scraps)];
    const size_t sizes[] = {0, scrap.size(), random() % 8};
    const size_t at = random() % (input.size() + 1);
    input.replace(at, sizes[random() % std::size(sizes)], scrap);
  }
  return input;
}

void replay(Target (*make)(const fs::path&), int mutations) {
  const testing::TemporaryFolder scratch;
  const Target target = make(scratch.path());
  for (const std::string& seed : target.seeds) EXPECT_NO_THROW(target.run(seed)) << fmt::format("{:?}", seed);

  std::mt19937 random(0);
  int accepted = 0;
  for (int trial = 0; trial < mutations; ++trial) {
    const std::string input = mutated(target, random);
    const auto run = [&] {
      target.run(input);
      ++accepted;
    };
    ASSERT_NO_THROW(may_refuse(run)) << fmt::format("{:?}", input);
  }
  // Some get past the parser, and some don't.
  EXPECT_GT(accepted, mutations / 50);
  EXPECT_LT(accepted, mutations);
}

TEST(Replay, Corpus) { replay(corpus, 1000); }
TEST(Replay, Csv) { replay(csv, 2000); }
TEST(Replay, Gguf) { replay(gguf, 1000); }
TEST(Replay, Jinja) { replay(jinja, 4000); }
TEST(Replay, Overrides) { replay(overrides, 1000); }
TEST(Replay, Pickle) { replay(pickle, 2000); }
TEST(Replay, Requests) { replay(requests, 4000); }
TEST(Replay, Safetensors) { replay(safetensors, 2000); }
TEST(Replay, Schema) { replay(schema, 300); }
TEST(Replay, Tokenizer) { replay(tokenizer, 1000); }

}  // namespace
}  // namespace graft::fuzz
