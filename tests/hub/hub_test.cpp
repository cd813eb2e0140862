#include <rapidcheck.h>

#include <algorithm>

#include "hub/address.h"
#include "hub/listing.h"
#include "support/files.h"

namespace graft::hub {
namespace {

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

}  // namespace
}  // namespace graft::hub
