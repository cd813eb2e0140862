// Generates the demo's task: café orders in free text, and each as strict JSON.
// Usage: demo_orders FOLDER, which gets train.jsonl and test.jsonl. No order is in both.
#include <fmt/format.h>

#include <array>
#include <set>

#include "base/json.h"
#include "base/random.h"

namespace {

struct Phrase {
  const char* said;
  const char* means;
};

constexpr auto kCounts = std::to_array<const char*>({"one", "two", "three", "four", "five", "six"});
constexpr auto kDrinks =
    std::to_array<const char*>({"latte", "espresso", "mocha", "tea", "lemonade", "smoothie", "cappuccino", "juice"});
constexpr auto kSizes = std::to_array<Phrase>({{"small ", "S"},
                                               {"little ", "S"},
                                               {"medium ", "M"},
                                               {"regular ", "M"},
                                               {"", "M"},
                                               {"large ", "L"},
                                               {"big ", "L"}});
constexpr auto kPlaces = std::to_array<Phrase>({{" to go", "out"},
                                                {" to take away", "out"},
                                                {" for the road", "out"},
                                                {" for here", "in"},
                                                {" to drink here", "in"},
                                                {"", "in"}});
constexpr auto kOpenings =
    std::to_array<const char*>({"I'd like ", "Can I get ", "We'll have ", "Hi, ", "Just ", "Morning! Make it "});
constexpr auto kEndings = std::to_array<const char*>({".", ", please.", ", thanks!"});

graft::Json make_order(uint64_t key) {
  const auto choose = [&](std::string_view what, size_t count) { return graft::derive(key, what) % count; };
  const size_t count = choose("count", kCounts.size()) + 1;
  const char* drink = kDrinks[choose("drink", kDrinks.size())];
  const Phrase size = kSizes[choose("size", kSizes.size())];
  const Phrase place = kPlaces[choose("place", kPlaces.size())];
  const std::string number = choose("digits", 3) == 0 ? std::to_string(count) : kCounts[count - 1];
  const std::string order =
      fmt::format("{}{} {}{}{}{}{}", kOpenings[choose("opening", kOpenings.size())], number, size.said, drink,
                  count > 1 ? "s" : "", place.said, kEndings[choose("ending", kEndings.size())]);
  const graft::Json answer = {{"drink", drink}, {"count", count}, {"size", size.means}, {"where", place.means}};
  return {{"prompt", order}, {"completion", answer.dump()}};
}

void write_orders(const graft::fs::path& folder) {
  graft::fs::create_directories(folder);
  std::set<std::string> seen;
  uint64_t key = 0;
  for (const auto& [name, rows] : {std::pair{"test.jsonl", 64}, std::pair{"train.jsonl", 8000}}) {
    std::string lines;
    for (int written = 0; written < rows;) {
      const std::string line = make_order(key++).dump();
      if (!seen.insert(line).second) continue;
      lines += line + "\n";
      ++written;
    }
    graft::write_file(folder / name, lines);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("usage: demo_orders FOLDER");
    write_orders(argv[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
