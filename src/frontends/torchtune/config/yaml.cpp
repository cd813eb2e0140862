#include "frontends/torchtune/config/yaml.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <regex>

#include "base/error.h"
#include "options/yaml_file.h"
#include "text/tokenizer/unicode.h"

namespace graft::torchtune {
namespace {

// These limits are needed because aliases can make a short file recursive, or expand it enormously.
constexpr int kDeepest = 64;
constexpr int kMostValues = 100'000;
constexpr size_t kMostTextBytes = 16 << 20;
constexpr size_t kLongestNumber = 128;  // std::regex recurses on each character.

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

std::optional<Json> as_number(std::string word) {
  static const std::regex whole("([-+]?)(?:0b([01_]+)|0x([0-9a-fA-F_]+)|(0[0-7_]+)|(0|[1-9][0-9_]*))");
  static const std::regex real(R"([-+]?[0-9][0-9_]*(\.[0-9_]*([eE][-+]?[0-9]+)?|[eE][-+]?[0-9]+)|)"
                               R"(\.[0-9][0-9_]*([eE][-+][0-9]+)?)");
  if (word.size() > kLongestNumber) return std::nullopt;
  if (std::smatch parts; std::regex_match(word, parts, whole)) {
    for (const auto& [group, base] : {std::pair{2, 2}, {3, 16}, {4, 8}, {5, 10}}) {
      std::string digits = parts[1] == "-" ? "-" + parts.str(group) : parts.str(group);
      std::erase(digits, '_');
      int64_t value = 0;
      if (std::from_chars(digits.data(), digits.data() + digits.size(), value, base).ec == std::errc()) return value;
    }
  }
  if (!std::regex_match(word, real)) return std::nullopt;
  std::erase(word, '_');
  const double value = std::strtod(word.c_str(), nullptr);
  return std::isfinite(value) ? std::optional<Json>(value) : std::nullopt;
}

Json plain_scalar(const std::string& word) {
  if (is_among(word, {"", "~", "null", "Null", "NULL"})) return nullptr;
  if (is_among(word, {"true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"})) return true;
  if (is_among(word, {"false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"})) return false;
  return as_number(word).value_or(word);
}

class Converter {
 public:
  explicit Converter(std::string_view place) : place_(place) {}

  Json convert(const YAML::Node& node, int depth = 0) {
    if (depth > kDeepest || ++values_ > kMostValues) fail(node, "is nested too deeply, or is too large");
    if (depth > 0 && !node.IsNull()) {
      // An alias is the very node that it refers to, and so has that node's place in the text.
      const std::string* holder = holders_.emplace(node.Mark().pos, top_level_key_).first->second;
      if (holder != top_level_key_) aliased_keys_.insert(*holder);
    }
    if (node.IsMap()) return mapping(node, depth);
    if (node.IsScalar()) return scalar(node);
    if (!node.IsSequence()) return nullptr;
    Json items = Json::array();
    for (const auto& item : node) items.push_back(convert(item, depth + 1));
    return items;
  }

  const std::set<std::string>& aliased_keys() const { return aliased_keys_; }

 private:
  [[noreturn]] void fail(const YAML::Node& node, std::string_view cause) const {
    throw InputError("{}:{}: {}", place_, node.Mark().line + 1, cause);
  }

  const std::string& text_of(const YAML::Node& node) {
    text_bytes_ += node.Scalar().size();
    if (text_bytes_ > kMostTextBytes) fail(node, "is too large");
    if (text::valid_utf8_size(node.Scalar()) < node.Scalar().size()) fail(node, "is not UTF-8; convert it");
    // A zero byte would cut a path or a message short.
    if (node.Scalar().find('\0') != std::string::npos) fail(node, "has a NUL character; remove it");
    return node.Scalar();
  }

  Json scalar(const YAML::Node& node) {
    const std::string& tag = node.Tag();
    if (tag == "!" || tag == "tag:yaml.org,2002:str") return text_of(node);  // "!" is the tag of quoted text.
    if (tag == "?" || is_among(tag.substr(tag.rfind(':') + 1), {"int", "float", "bool", "null"}))
      return plain_scalar(text_of(node));
    fail(node, fmt::format("the tag {} isn't supported; write a plain value", tag));
  }

  Json mapping(const YAML::Node& node, int depth) {
    Json own = Json::object();
    Json merged = Json::object();
    for (const auto& entry : node) {
      if (!entry.first.IsScalar()) fail(entry.first, "a key must be a word");
      const std::string& key = text_of(entry.first);
      if (depth == 0) top_level_key_ = &key;
      Json value = convert(entry.second, depth + 1);
      if (key != "<<") {
        if (!own.emplace(key, std::move(value)).second) fail(entry.first, fmt::format("{} is set twice", key));
        continue;
      }
      for (const Json& source : value.is_array() ? value : Json::array({value})) {
        if (!source.is_object()) fail(entry.first, "<< takes mappings");
        for (const auto& [name, member] : source.items()) merged.emplace(name, Json(member));
      }
    }
    merged.update(own);
    return merged;
  }

  std::string_view place_;
  int values_ = 0;
  size_t text_bytes_ = 0;
  const std::string* top_level_key_ = nullptr;  // The key being converted, or null if the document isn't a mapping.
  std::map<int, const std::string*> holders_;   // By a node's place, the top-level key under which it first came.
  std::set<std::string> aliased_keys_;
};

YamlMapping parse_document(const std::string& text, std::string_view place) {
  try {
    Converter converter(place);
    return {converter.convert(YAML::Load(text)), converter.aliased_keys()};
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML: {}{}", place, error.mark.line + 1, error.msg, syntax_hint(text));
  }
}

std::string string_text(const std::string& text) {
  const auto is_safe = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_./-${}").find(static_cast<char>(letter)) != std::string::npos;
  };
  // Whatever starts like a number is quoted, since YAML parsers differ on what is a number.
  const bool plain = plain_scalar(text).is_string() && std::ranges::all_of(text, is_safe) &&
                     std::string_view("0123456789.-{}").find(text[0]) == std::string::npos;
  return plain ? text : Json(text).dump();
}

std::string scalar_text(const Json& value) {
  if (value.is_string()) return string_text(value.get<std::string>());
  if (!value.is_number_float()) return value.dump();
  std::string text = python_text(value);
  if (text.find('.') == std::string::npos) text.insert(text.find('e'), ".0");  // PyYAML reads 2e-05 as text.
  return text;
}

// Appends `value` in block style. Its first line continues the last line of `out`.
void write_block(const Json& value, KeyOrder order, size_t indent, std::string& out) {
  const auto is_block = [](const Json& each) { return each.is_structured() && !each.empty(); };
  if (!is_block(value)) {
    out += scalar_text(value) + "\n";
    return;
  }
  std::vector<std::pair<std::string, const Json*>> members;
  for (const auto& [key, member] : value.items()) members.emplace_back(key, &member);
  if (order == KeyOrder::kSorted && value.is_object()) std::ranges::sort(members);
  for (const auto& [key, member] : members) {
    if (out.ends_with('\n')) out.append(indent, ' ');
    out += value.is_array() ? "- " : string_text(key) + (is_block(*member) ? ":\n" : ": ");
    write_block(*member, order, indent + 2, out);
  }
}

}  // namespace

Json parse_yaml(const std::string& text, std::string_view place) { return parse_document(text, place).values; }

YamlMapping read_yaml_mapping(const std::string& file) {
  const std::string text = read_yaml_file(file);
  YamlMapping mapping = parse_document(text, file);
  if (!mapping.values.is_object())
    throw InputError("{}: must hold lines of the form `key: value`{}", file, syntax_hint(text));
  return mapping;
}

std::string yaml_text(const Json& mapping, KeyOrder order) {
  std::string text;
  write_block(mapping, order, 0, text);
  return text;
}

std::string python_text(const Json& scalar) {
  if (scalar.is_string()) return scalar.get<std::string>();
  if (scalar.is_null()) return "None";
  if (scalar.is_boolean()) return scalar.get<bool>() ? "True" : "False";
  if (!scalar.is_number_float()) return scalar.dump();
  const std::string text = fmt::to_string(scalar.get<double>());
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

}  // namespace graft::torchtune
