// A JSON Schema (draft 2020-12), checked to hold only keywords that can be enforced. docs/structured.md lists them.
#pragma once

#include <memory>

#include "base/json.h"
#include "text/grammar/automaton.h"

namespace graft::text {

// It is cheap to copy, and safe to use from many threads.
class JsonSchema {
 public:
  enum Type : uint8_t { kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64 };
  static constexpr uint8_t kAnyType = 127;

  struct Bound {
    Json value;  // A number.
    bool is_lower = false;
    bool is_exclusive = false;
  };

  // One schema object. A value must satisfy all of its members.
  struct Node {
    std::string place;  // A JSON pointer.
    uint8_t types = kAnyType;
    std::vector<Json> value_lists;                    // Those of `enum` and `const`.
    std::vector<const Node*> all_of, any_of, one_of;  // The first includes the target of $ref.

    std::vector<Bound> bounds;
    Json multiple_of;

    int64_t min_length = 0;
    std::optional<int64_t> max_length;
    std::vector<Automaton> patterns;

    std::vector<const Node*> prefix_items;
    const Node* items = nullptr;
    int64_t min_items = 0;
    std::optional<int64_t> max_items;

    std::vector<std::string> property_order;
    std::map<std::string, const Node*> properties;
    std::vector<std::string> required;
    const Node* additional_properties = nullptr;

    // These return null where any value is allowed.
    const Node* item(size_t index) const { return index < prefix_items.size() ? prefix_items[index] : items; }
    const Node* property(const std::string& name) const {
      return properties.contains(name) ? properties.at(name) : additional_properties;
    }
    bool accepts(const Json& value, Budget& budget, int depth = 0) const;
  };

  // Throws an InputError that opens with `place`, and names the keyword at fault.
  JsonSchema(const Json& schema, const std::string& place, Budget& budget);
  JsonSchema(const Json& schema, const std::string& place, Budget&& budget = {}) : JsonSchema(schema, place, budget) {}

  static uint8_t type_of(const Json& value);

  const Node& root() const { return *root_; }
  // Whether the text is one JSON value that satisfies the schema. Its keys may come in any order.
  bool accepts_text(std::string_view text) const;

 private:
  std::shared_ptr<std::map<std::string, Node>> nodes_;  // By their places.
  const Node* root_;
};

}  // namespace graft::text
