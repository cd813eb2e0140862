// Flattens a schema's references, `allOf`, `anyOf` and `oneOf` into alternatives that each have only plain keywords.
#pragma once

#include "text/grammar/json_schema.h"

namespace graft::text {

// Schemas that a value must all satisfy. With none, any value will do.
using Schemas = std::vector<const JsonSchema::Node*>;

// One alternative: the values that satisfy the plain keywords of all these nodes.
struct Shape {
  struct Property {
    std::string name;
    bool is_required = false;
  };

  Schemas nodes;

  uint8_t types() const;
  // The only values that it allows, if it lists them.
  std::optional<std::vector<Json>> listed_values(Budget& budget) const;
  // The declared and the required names, in the schema's order.
  std::vector<Property> properties() const;
  Schemas property(const std::string& name) const;
  Schemas other_properties() const;
  Schemas item(size_t index) const;
};

// `known` holds nodes whose plain keywords apply as well, but which aren't expanded again.
std::vector<Shape> shapes_of(const Schemas& schemas, Budget& budget, const Shape& known = {});

}  // namespace graft::text
