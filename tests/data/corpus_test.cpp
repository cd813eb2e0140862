// What needs no Megatron: damaged files, bad requests, and the cases in which Megatron stops or hangs.
#include <fstream>
#include <map>
#include <numeric>
#include <random>

#include "data/corpus/files.h"
#include "data/corpus/samples.h"
#include "support/files.h"

namespace graft::data {
namespace {

using graft::testing::refused_with;
using ::testing::HasSubstr;
using Samples = std::vector<std::vector<int32_t>>;

class CorpusTest : public ::testing::Test {
 protected:
  // Its tokens count up from `first`.
  std::string write(const std::string& name, const std::vector<int>& lengths, int32_t first = 0) const {
    std::string prefix = folder.path() / name;
    CorpusWriter writer(prefix, request.vocabulary);
    for (const int length : lengths) {
      std::vector<int32_t> ids(length);
      std::iota(ids.begin(), ids.end(), std::exchange(first, first + length));
      writer.append(ids);
      writer.end_document();
    }
    writer.commit();
    return prefix;
  }

  // Without a sync, which would take most of the time.
  void overwrite(const std::string& name, std::string_view bytes) const {
    fs::remove(folder.path() / name);
    std::ofstream(folder.path() / name) << bytes;
  }

  Corpus open(const std::vector<std::string>& data_path) {
    request.data_path = data_path;
    return open_corpus(request);
  }

  Samples training(const std::vector<std::string>& data_path) {
    const CorpusSamples split = open(data_path).training;
    Samples samples;
    for (int64_t index = 0; index < split.size(); ++index) samples.push_back(split[index]);
    return samples;
  }

  auto opening(const std::vector<std::string>& data_path) {
    return [=, this] { training(data_path); };
  }

  graft::testing::TemporaryFolder folder;
  CorpusRequest request{.split = "1", .sequence_length = 4, .vocabulary = 1000, .samples = {30, 0, 0}};
  std::string a = write("a", {5, 1, 0, 17, 3, 9});
};

TEST_F(CorpusTest, EveryTruncationIsRefused) {
  for (const std::string name : {"a.idx", "a.bin"}) {
    const std::string whole = read_file(folder.path() / name);
    for (size_t size = 0; size < whole.size(); ++size) {
      overwrite(name, whole.substr(0, size));
      EXPECT_THAT(opening({a}), refused_with(folder.path() / name)) << size;
    }
    overwrite(name, whole);
  }
}

TEST_F(CorpusTest, ADamagedIndexIsRefusedOrGivesTheSameSamples) {
  const Samples expected = training({a});
  const std::string whole = read_file(a + ".idx");
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string damaged = whole;
    const int bytes = 1 + trial % 2;
    for (int byte = 0; byte < bytes; ++byte) damaged[random() % whole.size()] = static_cast<char>(random());
    overwrite("a.idx", damaged);
    try {
      EXPECT_EQ(training({a}), expected) << trial;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), HasSubstr(a + ".idx"));
      ++refused;
    }
  }
  EXPECT_GT(refused, 150);
}

TEST_F(CorpusTest, AnIdOutsideTheVocabularyIsLocated) {
  request.vocabulary = 34;
  request.samples[0] = 100;
  EXPECT_THAT(opening({a}), refused_with("a.bin: token 8 of sequence 4 is 34, outside the model's vocabulary of 34"));
}

TEST_F(CorpusTest, BadRequestsAreRefused) {
  EXPECT_THAT(opening({a + "x"}), refused_with("ax.idx: no such file"));
  EXPECT_THAT(opening({}), refused_with("--data-path"));
  EXPECT_THAT(opening({"1", a, a}), refused_with("must follow a positive weight"));
  EXPECT_THAT(opening({"1", a, "2"}), refused_with("at '2'"));
  EXPECT_THAT(opening({"0", a, "1", a}), refused_with("at '0'"));
  for (const char* split : {"", "a", "1,", "1,,1", "1,-1", "0,1", "1,1,1,1", "nan", "90%"}) {
    request.split = split;
    EXPECT_THAT(opening({a}), refused_with("--split '")) << split;
  }
  request.split = "1,99";
  EXPECT_THAT(opening({a}), refused_with("leaves none of it for the training set"));
  request.split = "1";
  request.samples[0] = int64_t{1} << 31;
  request.sequence_length = 1000;
  EXPECT_THAT(opening({a}), refused_with("too many to shuffle"));
  request.seed = int64_t{1} << 32;
  EXPECT_THAT(opening({a}), refused_with("--seed"));
}

TEST_F(CorpusTest, ACorpusTooSmallForAHeldOutSetIsLeftOutOfIt) {
  request.split = "2,1,0";
  request.samples = {5, 5, 5};
  const std::string single = write("single", {40}, 100);
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(open({single}).validation.size(), 0);
  const Corpus blend = open({"9", single, "1", a});
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("leaves none of it for the validation set"));
  EXPECT_EQ(blend.test.size(), 0);
  ASSERT_EQ(blend.validation.size(), 5);
  for (int index = 0; index < 5; ++index) EXPECT_LT(blend.validation[index][0], 100);
}

TEST_F(CorpusTest, AnUnweightedBlendGoesOnPastOneEpoch) {
  const std::string b = write("b", {30, 40, 27}, 100);  // 24 samples an epoch, to the 8 of `a`.
  request.samples[0] = 400;
  std::map<bool, int> counts;
  for (const std::vector<int32_t>& sample : training({a, b})) ++counts[sample[0] >= 100];
  EXPECT_NEAR(counts[false], 100, 1);
  EXPECT_EQ(counts[false] + counts[true], 400);
}

TEST_F(CorpusTest, TheFingerprintFollowsContentsAndWeights) {
  const std::string copy = write("elsewhere/copy", {5, 1, 0, 17, 3, 9});
  const auto fingerprint = [&](const std::vector<std::string>& data_path) { return open(data_path).fingerprint; };
  EXPECT_EQ(fingerprint({a}), fingerprint({copy + ".bin"}));
  EXPECT_NE(fingerprint({a}), fingerprint({write("other-tokens", {5, 1, 0, 17, 3, 9}, 1)}));
  EXPECT_NE(fingerprint({a}), fingerprint({write("other-lengths", {4, 2, 0, 17, 3, 9})}));
  EXPECT_EQ(fingerprint({"1", a, "3", copy}), fingerprint({"25", a, "75", copy}));
  EXPECT_NE(fingerprint({"1", a, "3", copy}), fingerprint({"1", a, "2", copy}));
  EXPECT_EQ(open({a, copy}).summary, "2 corpora, 10 documents, 70 tokens");
}

TEST_F(CorpusTest, AWriterThatDoesNotCommitLeavesTheOldCorpus) {
  const Samples before = training({a});
  CorpusWriter(a, request.vocabulary).append(std::vector<int32_t>(1 << 20));
  EXPECT_EQ(training({a}), before);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 2);
}

}  // namespace
}  // namespace graft::data
