#include "jobs/document.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace graft::jobs {
namespace {

const Json& nothing() {
  static const Json null;
  return null;
}

// Aliases can make a short file recursive or expand it enormously, so each value's size is taken from `allowance`.
Json from_yaml(const YAML::Node& node, int depth, int64_t& allowance) {
  constexpr int kDeepest = 64;
  const auto spend_on = [&](const YAML::Node& each) {
    allowance -= 16 + std::ssize(each.Scalar());
    if (depth > kDeepest || allowance < 0) throw YAML::Exception(each.Mark(), "too large");
  };
  spend_on(node);
  if (node.IsNull()) return nullptr;
  if (node.IsScalar()) {
    const std::string& word = node.Scalar();
    if (node.Tag() != "?") return word;  // It is quoted.
    if (word == "true" || word == "false") return word == "true";
    int64_t number = 0;
    std::from_chars(word.data(), word.data() + word.size(), number);
    return std::to_string(number) == word ? Json(number) : Json(word);
  }
  Json members = node.IsMap() ? Json::object() : Json::array();
  for (const auto& entry : node) {
    if (node.IsMap()) {
      spend_on(entry.first);
      members[entry.first.Scalar()] = from_yaml(entry.second, depth + 1, allowance);
    } else {
      members.push_back(from_yaml(entry, depth + 1, allowance));
    }
  }
  return members;
}

// YAML parsers differ on which bare words are numbers, dates or booleans, so any that might be is quoted.
void emit_text(const std::string& text, YAML::Emitter& out) {
  std::string lower;
  for (const unsigned char letter : text) lower += static_cast<char>(std::tolower(letter));
  const bool bare = !lower.empty() && lower[0] >= 'a' && lower[0] <= 'z' &&
                    lower.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_./-") == std::string::npos &&
                    !among(lower, {"y", "n", "yes", "no", "on", "off", "true", "false", "null"});
  if (!bare) out << YAML::DoubleQuoted;
  out << text;
}

void emit(const Json& value, YAML::Emitter& out) {
  if (value.is_string()) return emit_text(value.get_ref<const std::string&>(), out);
  if (value.is_null()) {
    out << YAML::Null;
  } else if (!value.is_structured()) {
    out << value.dump();
  } else {
    if (value.empty()) out << YAML::Flow;
    out << (value.is_object() ? YAML::BeginMap : YAML::BeginSeq);
    for (auto member = value.begin(); member != value.end(); ++member) {
      if (value.is_object()) emit_text(member.key(), out);
      emit(*member, out);
    }
    out << (value.is_object() ? YAML::EndMap : YAML::EndSeq);
  }
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.is_number() ? value.dump() : "";
}

}  // namespace

const Json& at(const Json& document, std::string_view path) {
  const size_t slash = path.find('/');
  const auto member = document.find(std::string(path.substr(0, slash)));
  if (member == document.end()) return nothing();
  return slash == std::string::npos ? *member : at(*member, path.substr(slash + 1));
}

std::string text_at(const Json& document, std::string_view path) { return text_of(at(document, path)); }

std::optional<int64_t> number_at(const Json& document, std::string_view path) {
  const Json& value = at(document, path);
  return value.is_number_integer() ? std::optional(value.get<int64_t>()) : std::nullopt;
}

Words words_at(const Json& document, std::string_view path) {
  Words words;
  for (const Json& word : at(document, path)) words.push_back(text_of(word));
  return words;
}

const Json& named(const Json& list, std::string_view name) {
  for (const Json& entry : list) {
    if (text_at(entry, "name") == name) return entry;
  }
  return nothing();
}

std::string label_of(const Json& object, const std::string& label) {
  const Json& labels = at(object, "metadata/labels");
  return labels.contains(label) ? text_of(labels[label]) : "";
}

bool among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::vector<Json> parse_documents(const std::string& yaml, std::string_view place) {
  try {
    int64_t allowance = 32 << 20;
    std::vector<Json> documents;
    for (const YAML::Node& node : YAML::LoadAll(yaml)) {
      if (!node.IsNull()) documents.push_back(from_yaml(node, 0, allowance));
    }
    return documents;
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML: {}", place, error.mark.line + 1, error.msg.substr(0, error.msg.find(':')));
  }
}

std::string as_yaml(const Json& document) {
  YAML::Emitter out;
  out.SetOutputCharset(YAML::EscapeNonAscii);  // Otherwise some characters would be read as line breaks.
  emit(document, out);
  return std::string(out.c_str()) + "\n";
}

}  // namespace graft::jobs
