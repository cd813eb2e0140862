#include "workflows/rollouts/rewards.h"

#include <gtest/gtest.h>

#include "support/files.h"
#include "workflows/rollouts/advantages.h"

namespace graft::workflows {
namespace {

OptionalValues scores(const std::string& reward, const Json& answer, const std::vector<std::string>& texts) {
  return load_rewards({reward}, 1).at(0).score({.rows = {{.answer = answer}}, .texts = texts}).values;
}

TEST(Rewards, TheLastNumberIsReadAsPeopleWriteIt) {
  const std::pair<const char*, double> cases[] = {{"48 + 24 = 72.\n#### 72", 72},
                                                  {"It costs $1,250.50.", 1250.5},
                                                  {"so x = -3", -3},
                                                  {"5-3", 3},
                                                  {"\\boxed{3/4}", 0.75},
                                                  {"1, 2, 3", 3},
                                                  {"−7", -7},
                                                  {"about .5", 0.5},
                                                  {"a loss of -$5", -5},
                                                  {"1e3", 1000},
                                                  {"12,34", 34}};
  for (const auto& [text, value] : cases) EXPECT_EQ(last_number(text), value) << text;
  EXPECT_EQ(last_number("none"), std::nullopt);
}

TEST(Rewards, BuiltInOnesAreOneOrZeroAndSkipReasoning) {
  EXPECT_EQ(scores("exact", "Paris", {" Paris\n", "paris", "<think>Rome?</think>Paris"}), (OptionalValues{1, 0, 1}));
  EXPECT_EQ(scores("number", "#### 1,000", {"1000.0", "1000 or 1001", "<think>1000</think>no"}),
            (OptionalValues{1, 0, 0}));
  EXPECT_EQ(scores("number", nullptr, {"1"}), (OptionalValues{std::nullopt}));
  EXPECT_EQ(scores(R"(regex:^\d+$)", nullptr, {"12", "a\n12", ""}), (OptionalValues{1, 0, 0}));

  const testing::TemporaryFolder folder;
  const fs::path schema = folder.path() / "schema.json";
  write_file(schema, R"({"type": "object", "properties": {"a": {"type": "integer"}, "b": {}}, "required": ["a"]})");
  EXPECT_EQ(scores("json-schema:" + schema.string(), nullptr, {R"({"b": 0, "a": 1})", R"({"a": 1.5})", "{}", "{"}),
            (OptionalValues{1, 0, 0, 0}));
}

TEST(Advantages, EqualOrMissingRewardsGiveExactlyNone) {
  for (const RewardScale scale : {RewardScale::kGroup, RewardScale::kBatch, RewardScale::kNone})
    EXPECT_EQ(advantages_of({-1, -1, {}, 0.1, 0.1, 0.1, {}, 5, {}}, 3, scale), std::vector<double>(9));
  EXPECT_EQ(advantages_of({1, {}, 3}, 3, RewardScale::kNone), (std::vector<double>{-1, 0, 1}));
}

}  // namespace
}  // namespace graft::workflows
