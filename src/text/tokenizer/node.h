// A vocabulary is too large for base/json.h, so tokenizer.json is read with simdjson.
#pragma once

#include <simdjson.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

// A JSON value that knows its place. Asking it for the wrong type is an InputError.
class Node {
 public:
  // The node is valid until `parser` is destroyed or used again.
  static Node parse(simdjson::dom::parser& parser, std::string_view json, const std::string& file);

  // An absent member is null.
  Node operator[](std::string_view key) const;
  bool is_null() const { return value_.error() != simdjson::SUCCESS || value_.is_null(); }

  std::string_view string() const;
  std::string_view string(std::string_view fallback) const { return is_null() ? fallback : string(); }
  bool flag(bool fallback) const;
  double number() const;
  int32_t index() const;  // A token id or a count.
  std::vector<Node> items() const;
  // For long collections, which need no place for each entry.
  simdjson::dom::array array() const;
  simdjson::dom::object object() const;

  [[noreturn]] void fail(std::string_view cause) const;
  // Refuses this component's "type".
  [[noreturn]] void refuse_type(std::string_view supported) const;

 private:
  using Value = simdjson::simdjson_result<simdjson::dom::element>;
  Node(const Value& value, std::string place) : value_(value), place_(std::move(place)) {}

  template <class T>
  T as(std::string_view expected) const;

  Value value_;
  std::string place_;
};

}  // namespace graft::text
