#include "text/grammar/shapes.h"

#include <algorithm>
#include <set>

namespace graft::text {
namespace {

template <class Select>
Schemas select_from(const Schemas& nodes, const Select& select) {
  Schemas selected;
  for (const JsonSchema::Node* node : nodes) {
    if (const JsonSchema::Node* part = select(*node); part != nullptr && std::ranges::count(selected, part) == 0)
      selected.push_back(part);
  }
  return selected;
}

}  // namespace

uint8_t Shape::types() const {
  uint8_t allowed = JsonSchema::kAnyType;
  for (const JsonSchema::Node* node : nodes) allowed &= node->types;
  return allowed;
}

std::optional<std::vector<Json>> Shape::listed_values(Budget& budget) const {
  const auto listing = std::ranges::find_if(nodes, [](const auto* node) { return !node->value_lists.empty(); });
  if (listing == nodes.end()) return std::nullopt;
  std::vector<Json> values;
  for (const Json& value : (*listing)->value_lists[0]) {
    if (std::ranges::all_of(nodes, [&](const auto* node) { return node->accepts(value, budget); }))
      values.push_back(value);
  }
  return values;
}

std::vector<Shape::Property> Shape::properties() const {
  std::set<std::string> required, seen;
  for (const JsonSchema::Node* node : nodes) required.insert(node->required.begin(), node->required.end());
  std::vector<Property> all;
  for (const auto names : {&JsonSchema::Node::property_order, &JsonSchema::Node::required}) {
    for (const JsonSchema::Node* node : nodes) {
      for (const std::string& name : node->*names) {
        if (seen.insert(name).second) all.push_back({name, required.contains(name)});
      }
    }
  }
  return all;
}

Schemas Shape::property(const std::string& name) const {
  return select_from(nodes, [&](const JsonSchema::Node& node) { return node.property(name); });
}

Schemas Shape::other_properties() const {
  return select_from(nodes, std::mem_fn(&JsonSchema::Node::additional_properties));
}

Schemas Shape::item(size_t index) const {
  return select_from(nodes, [&](const JsonSchema::Node& node) { return node.item(index); });
}

std::vector<Shape> shapes_of(const Schemas& schemas, Budget& budget, const Shape& known) {
  struct Partial {
    Shape shape;
    Schemas left;  // The next to add is the last.
  };
  std::vector<Shape> shapes;
  for (std::vector<Partial> open = {{known, {schemas.rbegin(), schemas.rend()}}}; !open.empty();) {
    Partial partial = std::move(open.back());
    open.pop_back();
    if (partial.shape.types() == 0) continue;
    if (partial.left.empty()) {
      shapes.push_back(std::move(partial.shape));
      continue;
    }
    const JsonSchema::Node* node = partial.left.back();
    partial.left.pop_back();
    budget.spend(4 + partial.shape.nodes.size());
    if (std::ranges::count(partial.shape.nodes, node) > 0) {
      open.push_back(std::move(partial));
      continue;
    }
    partial.shape.nodes.push_back(node);
    const auto or_none = [](const Schemas& options) { return options.empty() ? Schemas{nullptr} : options; };
    for (const JsonSchema::Node* any : or_none(node->any_of)) {
      for (const JsonSchema::Node* one : or_none(node->one_of)) {
        budget.spend(4 + partial.shape.nodes.size() + partial.left.size() + node->all_of.size());
        Schemas& left = open.emplace_back(partial).left;
        left.insert(left.end(), {one, any});
        left.insert(left.end(), node->all_of.rbegin(), node->all_of.rend());
        std::erase(left, nullptr);
      }
    }
  }
  return shapes;
}

}  // namespace graft::text
