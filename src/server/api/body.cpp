#include "server/api/body.h"

#include <cmath>

#include "server/api/api_error.h"

namespace graft::server {
namespace {

constexpr size_t kMaxDepth = 64;  // Values are copied and printed recursively, so depth uses stack.
constexpr int kMaxKeys = 1024;    // Parsing an object is quadratic in its keys.

void check_size(std::string_view text) {
  std::vector<int> keys;  // The number of keys so far in each list or object that is open.
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == '{' || letter == '[') {
      keys.push_back(0);
      if (keys.size() > kMaxDepth) throw InputError("the body is nested more than {} deep", kMaxDepth);
    } else if (keys.empty()) {
      continue;
    } else if (letter == '}' || letter == ']') {
      keys.pop_back();
    } else if (letter == ':' && ++keys.back() > kMaxKeys) {
      throw InputError("the body has an object of more than {} keys", kMaxKeys);
    }
  }
}

std::string abridged(std::string text) {
  constexpr size_t kLongest = 200;
  if (text.size() > kLongest) text.replace(kLongest, std::string::npos, "...");
  return text;
}

}  // namespace

Body::Body(std::string_view text) {
  check_size(text);
  try {
    json_ = parse_json(text, "the body");
  } catch (const InputError& error) {
    throw InputError("{}", abridged(error.what()));  // The parser's message quotes a bad string in full.
  }
  if (!json_.is_object()) throw InputError("the body must be a JSON object");
}

const Json* Body::find(const std::string& key) {
  const auto found = json_.find(key);
  if (found == json_.end() || found->is_null()) return nullptr;
  understood_.insert(key);
  return &*found;
}

bool Body::flag(const std::string& key, bool otherwise) {
  const Json* value = find(key);
  if (value == nullptr) return otherwise;
  require(value->is_boolean(), key, "true or false");
  return value->get<bool>();
}

std::string Body::text(const std::string& key) {
  const Json* value = find(key);
  require(value != nullptr && value->is_string() && !value->get_ref<const std::string&>().empty(), key, "some text");
  return value->get<std::string>();
}

std::optional<int64_t> Body::integer(const std::string& key, int64_t least, int64_t most) {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  const auto result = whole_number(*value, least, most);
  require(result.has_value(), key, fmt::format("a whole number from {} to {}", least, most));
  return result;
}

std::optional<double> Body::number(const std::string& key, double least, double most) {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  const double result = value->is_number() ? value->get<double>() : NAN;
  require(result >= least && result <= most, key, fmt::format("a number from {} to {}", least, most));
  return result;
}

bool Body::allow(const std::string& key, const Json& value) {
  return json_.contains(key) && json_[key] == value && find(key) != nullptr;
}

void Body::require(bool holds, const std::string& key, std::string_view expectation) const {
  if (holds) return;
  const std::string value = json_.contains(key) ? abridged(to_text(json_[key])) : "missing";
  throw ApiError({.param = key}, "{} is {}, but must be {}", key, value, expectation);
}

void Body::refuse_the_rest() const {
  for (const auto& [key, value] : json_.get_ref<const Json::object_t&>()) {
    if (value.is_null() || understood_.contains(key)) continue;
    throw ApiError({.param = abridged(key), .code = "unsupported_parameter"},
                   "{} = {} isn't supported here; leave it out", abridged(key), abridged(to_text(value)));
  }
}

std::optional<int64_t> whole_number(const Json& value, int64_t least, int64_t most) {
  if (!value.is_number()) return std::nullopt;
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_float()) {
    const auto real = value.get<double>();
    if (real != std::floor(real) || std::abs(real) > 0x1p53) return std::nullopt;
  }
  const auto result = value.get<int64_t>();
  return result >= least && result <= most ? std::optional(result) : std::nullopt;
}

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace graft::server
