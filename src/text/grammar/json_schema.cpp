#include "text/grammar/json_schema.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "text/grammar/regex_automaton.h"

namespace graft::text {
namespace {

using Node = JsonSchema::Node;

constexpr int kDeepestSchema = 200;

// Every other keyword that isn't read is an annotation, as the specification says of unknown ones.
constexpr std::string_view kUnenforceable[] = {"not",
                                               "if",
                                               "contains",
                                               "patternProperties",
                                               "propertyNames",
                                               "minProperties",
                                               "maxProperties",
                                               "dependencies",
                                               "dependentRequired",
                                               "dependentSchemas",
                                               "unevaluatedItems",
                                               "unevaluatedProperties",
                                               "$dynamicRef",
                                               "$recursiveRef",
                                               "uniqueItems"};

constexpr std::pair<std::string_view, uint8_t> kTypes[] = {
    {"null", JsonSchema::kNull},       {"boolean", JsonSchema::kBoolean},
    {"integer", JsonSchema::kInteger}, {"number", JsonSchema::kInteger | JsonSchema::kFraction},
    {"string", JsonSchema::kString},   {"array", JsonSchema::kArray},
    {"object", JsonSchema::kObject}};

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool is_escape = text[at] == '%' && at + 2 < text.size() &&
                           std::isxdigit(static_cast<unsigned char>(text[at + 1])) != 0 &&
                           std::isxdigit(static_cast<unsigned char>(text[at + 2])) != 0;
    decoded += is_escape ? static_cast<char>(std::stoi(std::string(text.substr(at + 1, 2)), nullptr, 16)) : text[at];
    at += is_escape ? 2 : 0;
  }
  return decoded;
}

// Reads the schema objects that can be reached from the root, each once.
class SchemaReader {
 public:
  SchemaReader(const Json& root, std::map<std::string, Node>& nodes, Budget& budget)
      : root_(root), nodes_(nodes), budget_(budget) {}

  const Node* read_all() {
    const Node* root = node_for(root_, Json::json_pointer());
    while (!unread_.empty()) {
      const Unread next = std::move(unread_.back());
      unread_.pop_back();
      read(next);
    }
    std::map<const Node*, bool> is_finished;
    for (const auto& [place, node] : nodes_) check_for_cycles(&node, is_finished, 0);
    return root;
  }

 private:
  struct Unread {
    const Json* json;
    Json::json_pointer pointer;
    Node* node;
  };

  // A schema may refer to itself only from inside a property or an item, or checking a value would never end.
  static void check_for_cycles(const Node* node, std::map<const Node*, bool>& is_finished, int depth) {
    const auto [entry, is_new] = is_finished.try_emplace(node, false);
    if (entry->second) return;
    if (!is_new || depth > kDeepestSchema)
      throw InputError(R"("$ref" at {} leads back to itself, or too deep)", node->place);
    for (const auto* list : {&node->all_of, &node->any_of, &node->one_of}) {
      for (const Node* next : *list) check_for_cycles(next, is_finished, depth + 1);
    }
    entry->second = true;
  }

  const Node* node_for(const Json& json, const Json::json_pointer& pointer) {
    const auto [entry, is_new] = nodes_.try_emplace(pointer.to_string());
    budget_.spend(50 + entry->first.size());
    entry->second.place = "#" + entry->first;
    if (is_new) unread_.push_back({&json, pointer, &entry->second});
    return &entry->second;
  }

  void read(const Unread& schema) {
    if (*schema.json == false) schema.node->types = 0;
    if (schema.json->is_boolean()) return;
    if (!schema.json->is_object())
      throw InputError("{} must be a schema: an object, true or false", schema.node->place);
    for (const auto& [keyword, value] : schema.json->items()) {
      try {
        read_keyword(schema, keyword, value);
      } catch (const InputError& error) {
        throw InputError("{:?} at {} {}", keyword, schema.node->place, error.what());
      }
    }
  }

  static void require(bool holds, std::string_view what) {
    if (!holds) throw InputError("must be {}", what);
  }
  static int64_t count_of(const Json& value) {
    require(value.is_number() && value >= 0 && std::trunc(value.get<double>()) == value.get<double>(),
            "a whole number");
    return static_cast<int64_t>(std::min(value.get<double>(), double{INT32_MAX}));
  }
  static uint8_t types_of(const Json& value) {
    uint8_t types = 0;
    for (const Json& name : value) {  // A string iterates as a list of one.
      const auto* found = std::ranges::find_if(kTypes, [&](const auto& type) { return name == type.first; });
      require(found != std::end(kTypes), "among null, boolean, integer, number, string, array and object");
      types |= found->second;
    }
    return types;
  }
  std::vector<const Node*> list_of(const Json& value, const Json::json_pointer& pointer) {
    require(value.is_array() && !value.empty(), "a list of schemas");
    std::vector<const Node*> list;
    for (const Json& item : value) list.push_back(node_for(item, pointer / list.size()));
    return list;
  }
  const Node* target_of(const Json& reference) {
    require(reference.is_string() && reference.get<std::string>().starts_with('#'),
            "a pointer into this schema, such as #/$defs/Name");
    try {
      const Json::json_pointer pointer(percent_decoded(reference.get<std::string>().substr(1)));
      budget_.spend(root_.at(pointer.parent_pointer()).size() / 8);  // Keys are looked up one by one.
      return node_for(root_.at(pointer), pointer);
    } catch (const Json::exception&) {
      throw InputError("names {}, which is not in the schema", reference.dump());
    }
  }

  void read_keyword(const Unread& schema, const std::string& keyword, const Json& value) {
    Node& node = *schema.node;
    budget_.spend(1 + schema.node->place.size());
    const Json::json_pointer pointer = schema.pointer / keyword;
    const bool has_no_effect = (keyword == "uniqueItems" && value == false) ||
                               (keyword == "minProperties" && value == 0) ||
                               (keyword == "propertyNames" && value == Json{{"type", "string"}});
    // An $id below the root would change what the references under it mean.
    const bool is_inner_id =
        keyword == "$id" && !schema.pointer.empty() && schema.json->dump().find("\"$ref\"") != std::string::npos;
    if ((std::ranges::count(kUnenforceable, keyword) > 0 && !has_no_effect) || is_inner_id)
      throw InputError("can't be enforced; leave it out");

    if (keyword == "type") node.types = types_of(value);
    if (keyword == "const") node.value_lists.push_back(Json::array({value}));
    if (keyword == "enum") require(node.value_lists.emplace_back(value).is_array(), "a list");
    if (keyword == "$ref") node.all_of.push_back(target_of(value));
    if (keyword == "allOf") std::ranges::copy(list_of(value, pointer), std::back_inserter(node.all_of));
    if (keyword == "anyOf") node.any_of = list_of(value, pointer);
    if (keyword == "oneOf") node.one_of = list_of(value, pointer);
    read_scalar_keyword(node, keyword, value);

    // Before draft 2020-12, a tuple's `items` was a list, and `additionalItems` described the rest.
    const bool is_old_tuple =
        keyword.ends_with("tems") && schema.json->contains("items") && schema.json->at("items").is_array();
    if (keyword == "prefixItems" || (keyword == "items" && is_old_tuple)) node.prefix_items = list_of(value, pointer);
    if (keyword == (is_old_tuple ? "additionalItems" : "items")) node.items = node_for(value, pointer);
    if (keyword == "minItems") node.min_items = count_of(value);
    if (keyword == "maxItems") node.max_items = count_of(value);

    if (keyword == "additionalProperties") node.additional_properties = node_for(value, pointer);
    if (keyword == "required") {
      require(value.is_array() && std::ranges::all_of(value, &Json::is_string), "a list of names");
      node.required = value.get<std::vector<std::string>>();
    }
    if (keyword == "properties") {
      require(value.is_object(), "an object of schemas");
      for (const auto& [name, property] : value.items())
        node.properties[node.property_order.emplace_back(name)] = node_for(property, pointer / name);
    }
  }

  void read_scalar_keyword(Node& node, const std::string& keyword, const Json& value) {
    if (keyword == "minimum" || keyword == "maximum" || keyword == "exclusiveMinimum" ||
        keyword == "exclusiveMaximum") {
      require(value.is_number(), "a number");
      node.bounds.push_back({value, keyword.ends_with("inimum"), keyword.starts_with("exclusive")});
    }
    if (keyword == "multipleOf") require((node.multiple_of = value).is_number() && value > 0, "a number above 0");
    if (keyword == "minLength") node.min_length = count_of(value);
    if (keyword == "maxLength") node.max_length = count_of(value);
    if (keyword != "pattern" && keyword != "format") return;
    require(value.is_string(), "text");
    const auto& text = value.get_ref<const std::string&>();
    if (keyword == "pattern") return node.patterns.push_back(regex_automaton(text, RegexMatch::kAnywhere, budget_));
    const std::string pattern = format_pattern(text);
    if (pattern.empty()) throw InputError("is {:?}, which can't be enforced; leave it out, or give a pattern", text);
    node.patterns.push_back(regex_automaton(pattern, RegexMatch::kWhole, budget_));
  }

  const Json& root_;
  std::map<std::string, Node>& nodes_;
  Budget& budget_;
  std::vector<Unread> unread_;
};

// Unlike Json's own comparison, this ignores the order of keys.
bool is_same_value(const Json& left, const Json& right) {
  if (!left.is_structured() || left.type() != right.type() || left.size() != right.size()) return left == right;
  if (left.is_array()) return std::equal(left.begin(), left.end(), right.begin(), is_same_value);
  return std::ranges::all_of(left.get_ref<const Json::object_t&>(), [&](const auto& member) {
    return right.contains(member.first) && is_same_value(member.second, right[member.first]);
  });
}

bool accepts_number(const Node& node, const Json& value) {
  const auto is_within = [&](const JsonSchema::Bound& bound) {
    return value == bound.value ? !bound.is_exclusive : (value > bound.value) == bound.is_lower;
  };
  if (!std::ranges::all_of(node.bounds, is_within)) return false;
  if (node.multiple_of.is_null()) return true;
  const double quotient = value.get<double>() / node.multiple_of.get<double>();
  return std::abs(quotient - std::round(quotient)) <= 4e-16 * std::abs(quotient);
}

bool accepts_string(const Node& node, const std::string& text) {
  const int64_t length = std::ssize(code_points(text));
  return length >= node.min_length && length <= node.max_length.value_or(length) &&
         std::ranges::all_of(node.patterns, [&](const Automaton& pattern) { return pattern.matches(text); });
}

}  // namespace

uint8_t JsonSchema::type_of(const Json& value) {
  if (value.is_number()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

bool JsonSchema::Node::accepts(const Json& value, Budget& budget, int depth) const {
  if (depth > kDeepestSchema) throw InputError("{} is nested too deeply", place);
  budget.spend();
  const auto accepted_by = [&](const Node* node, const Json& part) {
    return node == nullptr || node->accepts(part, budget, depth + 1);
  };
  const auto count_accepting = [&](const std::vector<const Node*>& nodes) {
    return std::ranges::count_if(nodes, [&](const Node* node) { return accepted_by(node, value); });
  };
  const auto lists_value = [&](const Json& list) {
    budget.spend(list.size() / 16);
    return std::ranges::any_of(list, [&](const Json& each) { return is_same_value(each, value); });
  };
  if ((types & type_of(value)) == 0 || !std::ranges::all_of(value_lists, lists_value) ||
      count_accepting(all_of) < std::ssize(all_of) || (!any_of.empty() && count_accepting(any_of) == 0) ||
      (!one_of.empty() && count_accepting(one_of) != 1))
    return false;
  if (value.is_number()) return accepts_number(*this, value);
  if (value.is_string()) return accepts_string(*this, value.get_ref<const std::string&>());
  if (value.is_array()) {
    for (size_t index = 0; index < value.size(); ++index) {
      if (!accepted_by(item(index), value[index])) return false;
    }
    return std::ssize(value) >= min_items && std::ssize(value) <= max_items.value_or(INT64_MAX);
  }
  return !value.is_object() ||
         (std::ranges::all_of(required, [&](const std::string& name) { return value.contains(name); }) &&
          std::ranges::all_of(value.get_ref<const Json::object_t&>(),
                              [&](const auto& member) { return accepted_by(property(member.first), member.second); }));
}

JsonSchema::JsonSchema(const Json& schema, const std::string& place, Budget& budget)
    : nodes_(std::make_shared<std::map<std::string, Node>>()) {
  try {
    root_ = SchemaReader(schema, *nodes_, budget).read_all();
  } catch (const InputError& error) {
    throw InputError("{}: {}", place, error.what());
  }
}

bool JsonSchema::accepts_text(std::string_view text) const {
  try {
    Budget budget;
    return root_->accepts(parse_json(text, ""), budget);
  } catch (const InputError&) {  // The text isn't JSON, or is nested too deeply to check.
    return false;
  }
}

}  // namespace graft::text
