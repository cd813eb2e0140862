// A vocabulary is too large for base/json.h, so tokenizer.json is read with simdjson.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

// A JSON value that knows its place. Asking it for the wrong type is an InputError.
class Node {
 public:
  static Node parse(std::string_view json, const std::string& file);

  // An absent member is null.
  Node operator[](std::string_view key) const;
  bool is_null() const;

  // Strings last as long as any node of their file.
  std::string_view string() const;
  std::string_view string(std::string_view fallback) const { return is_null() ? fallback : string(); }
  bool flag(bool fallback) const;
  double number() const;
  int32_t index() const;  // A token id or a count.
  std::vector<Node> items() const;

  // The two long collections, walked without a node for each entry.
  size_t size() const;
  void for_each_token(const std::function<void(std::string_view token, int32_t id)>& visit) const;
  void for_each_merge(const std::function<void(std::string_view left, std::string_view right)>& visit) const;

  // This object as text, with `members` (keys, and values as JSON text) in place of its own or added to them.
  std::string dump_with(std::map<std::string, std::string> members) const;

  [[noreturn]] void fail(std::string_view cause) const;
  // Refuses this component's "type".
  [[noreturn]] void refuse_type(std::string_view supported) const;

 private:
  struct Value;
  Node(Value value, std::string place);

  template <class T>
  T as(std::string_view expected) const;

  std::shared_ptr<const Value> value_;
  std::string place_;
};

}  // namespace graft::text
