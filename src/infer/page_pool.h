// Who holds which page of the cache of keys and values, and which pages can be found again by their tokens.
#pragma once

#include <array>
#include <compare>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kernels/serving.h"

namespace graft::infer {

// All that a page's keys and values depend on. Tokens are compared, not hashed, so a prompt can't collide with another.
struct PageKey {
  uint64_t adapter = 0;   // Its fingerprint.
  bool long_row = false;  // longrope rotates every token of a long row differently.
  uint64_t parent = 0;    // The serial number of the page before; 0 at the start.
  std::array<int32_t, kernels::kPageTokens> tokens{};

  auto operator<=>(const PageKey&) const = default;
};

class PagePool {
 public:
  struct Found {
    int64_t page;
    uint64_t serial;
  };

  explicit PagePool(int64_t size) : size_(size) {}

  int64_t size() const { return size_; }
  int64_t available() const { return size_ - std::ssize(pages_) + std::ssize(blank_) + std::ssize(idle_); }

  // Takes an available page: a blank one if there is any, or else the one that has been idle for longest.
  int64_t take();
  // Shares the page that has this key, if any has.
  std::optional<Found> share(const PageKey& key);
  // Lets others find a full page. Returns the serial number for the key of the next.
  uint64_t publish(int64_t page, const PageKey& key);
  // Takes back a sequence's pages. Its last are forgotten first, since they are no use without those before them.
  void release(std::span<const int64_t> pages);

 private:
  using Index = std::map<PageKey, Found>;

  struct Page {
    int64_t holders = 0;
    std::optional<Index::iterator> entry;
    std::list<int64_t>::iterator idle;  // This is valid while it has an entry and no holder.
  };

  int64_t size_;
  std::vector<Page> pages_;  // Only the pages that have been used. The others' memory hasn't been touched.
  std::vector<int64_t> blank_;
  std::list<int64_t> idle_;
  Index index_;
  uint64_t serial_ = 0;
};

}  // namespace graft::infer
