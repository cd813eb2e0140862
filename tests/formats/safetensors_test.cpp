#include "formats/safetensors.h"

#include "base/random.h"
#include "formats/model_weights.h"
#include "support/files.h"
#include "support/tensors.h"

namespace graft::formats {
namespace {

using testing::random;
using testing::refused_with;

class Safetensors : public ::testing::Test {
 protected:
  Safetensors() { write_safetensors(path, tensors); }

  testing::TemporaryFolder folder;
  fs::path path = folder.path() / "weights.safetensors";
  NamedTensors tensors = {
      {"a", random({3}).to(at::kBFloat16)}, {"b", random({5, 2}).t()}, {"c", at::arange(4)}, {"scalar", random({})}};
};

TEST_F(Safetensors, ReadsWhatItWrote) {
  const NamedTensors read = read_safetensors(path);
  ASSERT_EQ(read.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    release_pages(read.at(name));
    EXPECT_TRUE(read.at(name).equal(tensor)) << name;
  }
}

TEST_F(Safetensors, RandomTensorsComeBackFromAnyShards) {
  constexpr at::ScalarType kEveryType[] = {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong,
                                           at::kInt,   at::kShort,    at::kChar, at::kByte,   at::kBool};
  constexpr const char* kNames[] = {"a.", "\"", "\\", "é\n", "../", ""};
  at::manual_seed(0);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<PlannedTensor> planned;
    for (int64_t count = testing::random_size(1, 12); count > 0; --count) {
      std::vector<int64_t> shape(testing::random_size(0, 4));
      for (int64_t& extent : shape) extent = testing::random_size(1, 5);
      Tensor values = at::randint(100, shape, at::kLong).to(kEveryType[testing::random_size(0, 9)]);
      planned.push_back({kNames[testing::random_size(0, 5)] + std::to_string(count), shape, values.scalar_type(),
                         [values] { return values; }});
    }
    const testing::TemporaryFolder model;
    write_model_weights(model.path(), planned, testing::random_size(1, 2000));
    const NamedTensors read = read_model_weights(model.path());
    ASSERT_EQ(read.size(), planned.size());
    for (const PlannedTensor& each : planned)
      EXPECT_TRUE(read.at(each.name).scalar_type() == each.type && read.at(each.name).equal(each.compute()));
  }
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string bytes = read_file(path);
  for (size_t size = 0; size < bytes.size(); size += 7) {
    EXPECT_THAT([&] { read_safetensors(folder.write("cut", bytes.substr(0, size))); }, refused_with("truncated"));
  }
}

TEST_F(Safetensors, ADamagedHeaderIsRefusedOrStaysInsideTheFile) {
  const std::string bytes = read_file(path);
  const std::string_view letters = "0123456789-e[]{},\"";
  int refused = 0;
  for (uint64_t trial = 0; trial < 300; ++trial) {
    std::string damaged = bytes;
    damaged[derive(1, trial) % bytes.size()] = letters[derive(2, trial) % letters.size()];
    try {
      for (const auto& [name, tensor] : read_safetensors(folder.write("damaged", damaged)))
        EXPECT_LT(tensor.clone().nbytes(), bytes.size());
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

TEST_F(Safetensors, SizesThatTheFileCannotBackAreRefused) {
  const auto expect_refused = [&](const std::string& entries, const char* cause) {
    const std::string header = "{" + entries + "}";
    const fs::path file =
        folder.write("odd", std::string{static_cast<char>(header.size())} + std::string(7, '\0') + header + "12345678");
    EXPECT_THAT([&] { read_safetensors(file); }, refused_with(cause)) << entries;
  };
  const auto entry = [](const char* name, const char* shape, const char* end) {
    return fmt::format(R"("{}":{{"dtype":"F32","shape":[{}],"data_offsets":[0,{}]}})", name, shape, end);
  };
  expect_refused(entry("a", "2", "8") + "," + entry("b", "2", "8"), "tensor b shares its bytes");
  expect_refused(entry("a", "1e30", "8"), "not whole numbers");
  expect_refused(entry("a", "2", "8.5"), "not whole numbers");
  expect_refused(entry("a", "1000000000000", "4000000000000"), "past the end of the file");
  expect_refused(entry("a", "4294967296,4294967296", "0"), "impossible shape");
}

TEST_F(Safetensors, AShardStaysInItsFolder) {
  folder.write("model/model.safetensors.index.json", R"({"weight_map": {"a": "../weights.safetensors"}})");
  EXPECT_THAT([&] { read_model_weights(folder.path() / "model"); }, refused_with("not the name of a file beside it"));
}

}  // namespace
}  // namespace graft::formats
