#include "text/tokenizer/node.h"

#include <simdjson.h>

#include <optional>
#include <utility>

#include "base/error.h"
#include "text/tokenizer/token_table.h"

namespace graft::text {

namespace dom = simdjson::dom;

struct Node::Value {
  std::shared_ptr<const dom::document> document;
  std::optional<dom::element> element;
};

namespace {

// A merge is written either as "a b" or as ["a", "b"].
std::optional<std::pair<std::string_view, std::string_view>> read_pair(dom::element merge) {
  std::string_view left;
  std::string_view right;
  if (merge.get(left) == simdjson::SUCCESS) {
    const size_t space = left.find(' ');
    if (space == std::string_view::npos) return std::nullopt;
    return std::pair(left.substr(0, space), left.substr(space + 1));
  }
  if (merge.at(0).get(left) != simdjson::SUCCESS || merge.at(1).get(right) != simdjson::SUCCESS) return std::nullopt;
  return std::pair(left, right);
}

}  // namespace

Node::Node(Value value, std::string place)
    : value_(std::make_shared<const Value>(std::move(value))), place_(std::move(place)) {}

Node Node::parse(std::string_view json, const std::string& file) {
  const auto document = std::make_shared<dom::document>();
  dom::parser parser;
  dom::element root;
  const auto error =
      json.empty() ? simdjson::EMPTY : parser.parse_into_document(*document, json.data(), json.size()).get(root);
  if (error != simdjson::SUCCESS) {
    throw InputError("{}: not valid JSON ({}); download or save it again", file, simdjson::error_message(error));
  }
  return {{document, root}, file + ": "};
}

template <class T>
T Node::as(std::string_view expected) const {
  T result{};
  if (is_null() || value_->element->get(result) != simdjson::SUCCESS) fail(fmt::format("must be {}", expected));
  return result;
}

Node Node::operator[](std::string_view key) const {
  Value member{value_->document};
  if (dom::element found; as<dom::object>("an object")[key].get(found) == simdjson::SUCCESS) member.element = found;
  return {std::move(member), fmt::format("{}{}{}", place_, place_.ends_with(' ') ? "" : ".", key)};
}

bool Node::is_null() const { return !value_->element || value_->element->is_null(); }
std::string_view Node::string() const { return as<std::string_view>("a string"); }
bool Node::flag(bool fallback) const { return is_null() ? fallback : as<bool>("true or false"); }
double Node::number() const { return as<double>("a number"); }

int32_t Node::index() const {
  const auto index = as<uint64_t>("a whole number");
  if (index > kMaxTokenId) fail(fmt::format("must be at most {}", kMaxTokenId));
  return static_cast<int32_t>(index);
}

std::vector<Node> Node::items() const {
  std::vector<Node> items;
  for (const dom::element item : as<dom::array>("a list")) {
    items.push_back({{value_->document, item}, fmt::format("{}[{}]", place_, items.size())});
  }
  return items;
}

size_t Node::size() const {
  const bool is_list = !is_null() && value_->element->is_array();
  const size_t size = is_list ? as<dom::array>("a list").size() : as<dom::object>("a list or an object").size();
  // simdjson's count saturates at this value.
  if (size >= kMaxTokenId) fail(fmt::format("must have fewer than {} entries", kMaxTokenId));
  return size;
}

void Node::for_each_token(const std::function<void(std::string_view, int32_t)>& visit) const {
  for (const auto [token, value] : as<dom::object>("an object")) {
    uint64_t id = 0;
    if (value.get(id) != simdjson::SUCCESS || id > kMaxTokenId) {
      fail(fmt::format("the id of '{}' must be a whole number up to {}", token, kMaxTokenId));
    }
    visit(token, static_cast<int32_t>(id));
  }
}

void Node::for_each_merge(const std::function<void(std::string_view, std::string_view)>& visit) const {
  size_t index = 0;
  for (const dom::element merge : as<dom::array>("a list")) {
    const auto pair = read_pair(merge);
    if (!pair) fail(fmt::format("entry {} is not a pair of tokens", index));
    visit(pair->first, pair->second);
    ++index;
  }
}

std::string Node::dump_with(std::map<std::string, std::string> members) const {
  for (const auto [key, value] : as<dom::object>("an object")) {
    if (!members.contains(std::string(key))) members.emplace(key, simdjson::minify(value));
  }
  std::string text;
  for (const auto& [key, value] : members) text += fmt::format("{}\n  {:?}: {}", text.empty() ? "" : ",", key, value);
  return "{" + text + "\n}\n";
}

void Node::fail(std::string_view cause) const {
  throw InputError("{}{}{}", place_, place_.ends_with(' ') ? "" : ": ", cause);
}

void Node::refuse_type(std::string_view supported) const {
  fail(fmt::format("{} is not supported; use a tokenizer made of {}", (*this)["type"].string(), supported));
}

}  // namespace graft::text
