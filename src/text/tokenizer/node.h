// Reads tokenizer.json with simdjson, because a vocabulary is too large to parse quickly with base/json.h.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

// A JSON value that knows its path in the file, for error messages. Asking it for the wrong type throws an InputError.
class Node {
 public:
  static Node parse(std::string_view json, const std::string& file);

  // An absent member is null.
  Node operator[](std::string_view key) const;
  bool is_null() const;

  // A returned string stays valid as long as any Node of its file lives.
  std::string_view string() const;
  std::string_view string(std::string_view fallback) const { return is_null() ? fallback : string(); }
  bool flag(bool fallback) const;
  double number() const;
  int32_t index() const;  // A token id or a count.
  std::vector<Node> items() const;

  // These walk the vocabulary and the merges, which are long, without making a Node for each entry.
  size_t size() const;
  void for_each_token(const std::function<void(std::string_view token, int32_t id)>& visit) const;
  void for_each_merge(const std::function<void(std::string_view left, std::string_view right)>& visit) const;

  // Serialises this object, with `members` (keys, and values as JSON text) replacing its own or added to them.
  std::string dump_with(std::map<std::string, std::string> members) const;

  [[noreturn]] void fail(std::string_view cause) const;
  // Throws the InputError for an unsupported "type" of this component.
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
