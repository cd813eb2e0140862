// Kubernetes objects and kubeconfigs, held as JSON. Nearly every field of them is optional.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace graft::jobs {

using Words = std::vector<std::string>;
using Pairs = std::map<std::string, std::string>;

// Returns the value at a path such as "spec/trainer/image". A missing value is null, which iterates as an empty list.
const Json& at(const Json& document, std::string_view path);
std::string text_at(const Json& document, std::string_view path);  // A number as its digits; anything else is empty.
std::optional<int64_t> number_at(const Json& document, std::string_view path);
Words words_at(const Json& document, std::string_view path);
const Json& named(const Json& list, std::string_view name);          // The entry with that "name", or null.
std::string label_of(const Json& object, const std::string& label);  // Empty if it has none.

bool among(std::string_view word, std::initializer_list<std::string_view> words);

// Errors open with `place`, and quote nothing of the text, which may hold a token.
std::vector<Json> parse_documents(const std::string& yaml, std::string_view place);
std::string as_yaml(const Json& document);

}  // namespace graft::jobs
