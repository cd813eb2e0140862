#include "text/tokenizer/node.h"

#include "base/error.h"
#include "text/tokenizer/token_table.h"

namespace graft::text {

Node Node::parse(simdjson::dom::parser& parser, std::string_view json, const std::string& file) {
  const Value root = parser.parse(json.data(), json.size());
  if (root.error() != simdjson::SUCCESS) {
    throw InputError("{}: not valid JSON ({}); download or save it again", file, simdjson::error_message(root.error()));
  }
  return {root, file + ": "};
}

template <class T>
T Node::as(std::string_view expected) const {
  T result{};
  if (value_.get(result) != simdjson::SUCCESS) fail(fmt::format("must be {}", expected));
  return result;
}

Node Node::operator[](std::string_view key) const {
  return {object()[key], fmt::format("{}{}{}", place_, place_.ends_with(' ') ? "" : ".", key)};
}

std::string_view Node::string() const { return as<std::string_view>("a string"); }
bool Node::flag(bool fallback) const { return is_null() ? fallback : as<bool>("true or false"); }
double Node::number() const { return as<double>("a number"); }
simdjson::dom::array Node::array() const { return as<simdjson::dom::array>("a list"); }
simdjson::dom::object Node::object() const { return as<simdjson::dom::object>("an object"); }

int32_t Node::index() const {
  const auto index = as<uint64_t>("a whole number");
  if (index > kMaxTokenId) fail(fmt::format("must be at most {}", kMaxTokenId));
  return static_cast<int32_t>(index);
}

std::vector<Node> Node::items() const {
  std::vector<Node> items;
  for (simdjson::dom::element item : array()) {
    items.push_back({Value(simdjson::dom::element(item)), fmt::format("{}[{}]", place_, items.size())});
  }
  return items;
}

void Node::fail(std::string_view cause) const {
  throw InputError("{}{}{}", place_, place_.ends_with(' ') ? "" : ": ", cause);
}

void Node::refuse_type(std::string_view supported) const {
  fail(fmt::format("{} is not supported; use a tokenizer made of {}", (*this)["type"].string(), supported));
}

}  // namespace graft::text
