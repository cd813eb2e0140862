#include "formats/safetensors.h"

#include "base/random.h"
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

TEST_F(Safetensors, AShardStaysInItsFolder) {
  folder.write("model/model.safetensors.index.json", R"({"weight_map": {"a": "../weights.safetensors"}})");
  EXPECT_THAT([&] { read_model_weights(folder.path() / "model"); }, refused_with("not the name of a file beside it"));
}

}  // namespace
}  // namespace graft::formats
