#include "formats/weights_file.h"

#include <fcntl.h>

#include "formats/model_weights.h"
#include "formats/safetensors.h"
#include "support/files.h"
#include "support/tensors.h"

namespace graft::formats {
namespace {

class ChangedWeights : public ::testing::Test {
 protected:
  ChangedWeights() {
    write_safetensors(path, {{"a", values}, {"b", values + 1}});
    // Otherwise a write within the clock's tick would leave the time as it is.
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(1));
  }

  void overwrite_in_place() const {
    const std::string zeros(fs::file_size(path), '\0');
    File(path, O_WRONLY | O_TRUNC).write(zeros);
  }

  static auto reports_change() { return ::testing::ThrowsMessage<Error>(::testing::HasSubstr("changed while")); }

  testing::TemporaryFolder folder;
  fs::path path = folder.path() / "weights.safetensors";
  Tensor values = testing::random({700, 1001});
};

TEST_F(ChangedWeights, TensorsInMemoryAndTheirAliasesOutliveTheFile) {
  const NamedTensors read = read_safetensors(path);
  const Tensor alias = read.at("b").t().slice(0, 5);
  read_into_memory({read.at("a"), read.at("b"), read.at("a"), values, Tensor()});
  const NamedTensors copied = copy_weights(path);
  fs::resize_file(path, 0);
  release_pages(read.at("a"));
  EXPECT_TRUE(read.at("a").equal(values));
  EXPECT_TRUE(alias.equal((values + 1).t().slice(0, 5)));
  EXPECT_TRUE(copied.at("a").equal(values));
}

TEST_F(ChangedWeights, AViewReportsAnOverwriteOfTheSameSize) {
  const Tensor view = read_safetensors(path).at("a");
  overwrite_in_place();
  EXPECT_THAT([&] { release_pages(view); }, reports_change());
  EXPECT_THAT([&] { read_into_memory({view}); }, reports_change());
}

TEST_F(ChangedWeights, AViewReportsATruncation) {
  const Tensor view = read_safetensors(path).at("b");
  fs::resize_file(path, 100);
  EXPECT_THAT([&] { read_into_memory({view}); }, reports_change());
}

TEST_F(ChangedWeights, ALinkANewModeOrAReplacementByRenamingIsNoChange) {
  const Tensor view = read_safetensors(path).at("a");
  fs::create_hard_link(path, folder.path() / "link");
  fs::permissions(path, fs::perms::owner_all);
  write_safetensors(path, {{"a", values * 2}});
  read_into_memory({view});
  EXPECT_TRUE(view.equal(values));
}

}  // namespace
}  // namespace graft::formats
