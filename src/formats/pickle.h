// The part of Python's pickle format that a saved state dict uses, read as plain data.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace graft::formats {

// Nothing is imported or called. Where Python would call a function, the result is a record of that call.
class Pickle {
 public:
  struct Object {
    enum class Kind { kNone, kInteger, kOtherNumber, kText, kSequence, kDict, kGlobal, kCall, kPersistentId };

    Kind kind = Kind::kNone;
    int64_t integer = 0;    // A bool is 0 or 1.
    std::string_view text;  // A string's text, or a global's name as "module.name".
    // A tuple's or a list's items; a dict's keys and values, in turn; a call's function and its tuple of arguments; or
    // the one object that a persistent id is. Objects may refer to each other in cycles.
    std::vector<const Object*> items;
  };

  // Reads one pickle from the start of `bytes`, and advances them past it. The bytes and `allowed_globals` must outlive
  // this object. collections.OrderedDict is read as a dict, and any other global that isn't allowed is an InputError,
  // as is damage. Errors open with `place`.
  Pickle(std::string_view& bytes, std::span<const std::string_view> allowed_globals, const std::string& place);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Object& root() const { return *root_; }

 private:
  std::deque<Object> objects_;
  const Object* root_ = nullptr;
};

}  // namespace graft::formats
