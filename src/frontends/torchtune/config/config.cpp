#include "frontends/torchtune/config/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <span>

#include "base/error.h"
#include "base/spelling.h"
#include "data/names.h"
#include "frontends/torchtune/config/built_in.h"
#include "frontends/torchtune/config/yaml.h"
#include "text/tokenizer/unicode.h"

namespace graft::torchtune {
namespace {

using Path = std::vector<std::string>;

// Splits a path into its keys: "a.b[0]" gives a, b and 0.
Path split_path(std::string_view text) {
  Path path(1);
  for (const char letter : text) {
    if (letter == '.' || letter == '[') {
      path.emplace_back();
    } else if (letter != ']') {
      path.back() += letter;
    }
  }
  return path;
}

std::string dotted(const Path& path) { return fmt::to_string(fmt::join(path, ".")); }

// Returns a mapping's or a list's entry, or null if there is none.
template <class Tree>
Tree* member_of(Tree& parent, const std::string& key) {
  if (parent.is_object()) return parent.contains(key) ? &parent[key] : nullptr;
  size_t index = 0;
  const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), index);
  const bool is_index = error == std::errc() && end == key.data() + key.size();
  return parent.is_array() && is_index && index < parent.size() ? &parent[index] : nullptr;
}

class Resolver {
 public:
  explicit Resolver(const Json& root) : root_(root) {}

  Json resolve(const Json& value, const Path& at) {
    if (value.is_string()) return interpolate(value.get<std::string>(), at);
    spend(1, at);
    if (!value.is_structured()) return value;
    Json result = value;
    for (const auto& [key, member] : result.items()) {
      spend(key.size(), at);
      Path inner = at;
      inner.push_back(key);
      member = resolve(member, inner);
    }
    return result;
  }

  const std::set<std::string>& references() const { return references_; }

 private:
  static constexpr int kDeepest = 100;
  static constexpr size_t kMostWork = 1 << 22;  // Each line of a config could double a text's length.

  void spend(size_t work, const Path& at) {
    work_ += work;
    if (work_ > kMostWork) throw InputError("{}: the interpolations make the config too large", dotted(at));
  }

  static size_t closing_brace(std::string_view text, size_t opening, const Path& at) {
    for (size_t i = opening, open = 0; i < text.size(); ++i) {
      open += text[i] == '{' ? 1 : 0;
      if (text[i] == '}' && --open == 0) return i;
    }
    throw InputError("{}: a ${{ is never closed; if it is text, write \\${{", dotted(at));
  }

  // Text that is one reference keeps the type of what it refers to.
  Json interpolate(std::string_view text, const Path& at) {
    if (text == "???") throw InputError("{0} has no value yet; give it one, as in {0}=VALUE", dotted(at));
    std::string out;
    size_t done = 0;
    for (size_t start = text.find("${"); start != std::string::npos; start = text.find("${", done)) {
      size_t slashes = 0;  // Before ${, two backslashes stand for one, and an odd one escapes it.
      while (start - slashes > done && text[start - slashes - 1] == '\\') ++slashes;
      out.append(text.substr(done, start - slashes - done)).append(slashes / 2, '\\');
      if (slashes % 2 == 1) {
        out += "${";
        done = start + 2;
        continue;
      }
      done = closing_brace(text, start + 1, at) + 1;
      Json value = follow(text.substr(start + 2, done - start - 3), at);
      if (start == 0 && done == text.size()) return value;
      if (value.is_structured()) throw InputError("{}: a list or a section can't be part of a text", dotted(at));
      out += python_text(value);
    }
    out += text.substr(done);
    spend(out.size() + 1, at);
    return out;
  }

  Json follow(std::string_view expression, const Path& at) {
    if (++depth_ > kDeepest) throw InputError("{}: its interpolation leads back to itself", dotted(at));
    constexpr std::string_view kVariable = "oc.env:";
    const std::string text(data::trimmed(python_text(interpolate(expression, at))));
    Json value = text.starts_with(kVariable) ? variable(text.substr(kVariable.size()), at) : look_up(text, at);
    --depth_;
    return value;
  }

  static Json variable(const std::string& arguments, const Path& at) {
    const size_t comma = arguments.find(',');
    const std::string name(data::trimmed(arguments.substr(0, comma)));
    if (const char* value = std::getenv(name.c_str())) {
      if (text::valid_utf8_size(value) == std::string_view(value).size()) return value;
      throw InputError("{}: the environment variable {} is not UTF-8", dotted(at), name);
    }
    if (comma == std::string::npos) throw InputError("{}: the environment variable {} isn't set", dotted(at), name);
    const std::string otherwise(data::trimmed(arguments.substr(comma + 1)));
    if (otherwise.starts_with('"') || otherwise.starts_with('\'')) return parse_yaml(otherwise, dotted(at));
    return otherwise == "null" ? Json() : Json(otherwise);
  }

  Json look_up(const std::string& reference, const Path& at) {
    if (reference.find(':') != std::string::npos)
      throw InputError("{}: ${{{}}} isn't supported; oc.env is the only resolver", dotted(at), reference);
    const size_t dots = std::min(reference.find_first_not_of('.'), reference.size());  // Each dot goes up a level.
    Path path(at.begin(), dots == 0 || dots > at.size() ? at.begin() : at.end() - static_cast<ptrdiff_t>(dots));
    std::ranges::copy(split_path(reference.substr(dots)), std::back_inserter(path));

    Json followed;  // Holds the resolved value if the path goes through another reference.
    const Json* value = dots > at.size() ? nullptr : &root_;
    bool is_resolved = false;
    for (auto key = path.begin(); key != path.end() && value != nullptr; ++key) {
      if (value->is_string() && !std::exchange(is_resolved, true)) {
        references_.insert(dotted({path.begin(), key}));
        followed = resolve(*value, {path.begin(), key});
        value = &followed;
      }
      value = member_of(*value, *key);
    }
    if (value == nullptr) throw InputError("{}: refers to ${{{}}}, which isn't in the config", dotted(at), reference);
    references_.insert(dotted(path));
    return is_resolved ? *value : resolve(*value, path);
  }

  const Json& root_;
  int depth_ = 0;
  size_t work_ = 0;
  std::set<std::string> references_;
};

bool has_component(const Json* value) { return value != nullptr && value->is_object() && value->contains(kComponent); }

// A section that the removal leaves empty is removed too.
void remove_key(Json& parent, std::span<const std::string> path, const std::string& argument) {
  Json* member = parent.is_object() ? member_of(parent, path[0]) : nullptr;
  if (member == nullptr) throw InputError("{}: the config has no such key to remove", argument);
  if (path.size() > 1) {
    remove_key(*member, path.subspan(1), argument);
    if (!member->empty()) return;
  }
  if (has_component(member) || path[0] == kComponent)
    throw InputError("{}: a component can't be removed from the command line; edit a copy (tune cp)", argument);
  parent.erase(path[0]);
}

Json read_value(const std::string& key, const std::string& text) {
  if (text == "None") return nullptr;
  if (key.find("max_filename") != std::string::npos) return text;
  // Kubeflow's SDK sends a system prompt unquoted, with whatever colons and number signs it has.
  const bool is_quoted = text.size() > 1 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0];
  if (key.ends_with("new_system_prompt") && !is_quoted && text != "null" && !text.empty()) return text;
  return parse_yaml(text, key);
}

// Merges sections key by key, and replaces any other value. If `config` is given, `target` is the part of it at `at`,
// and a list can't replace a section or the other way round.
void merge(Json& target, const Json& change, const Json* config = nullptr, const Path& at = {}) {
  if (config != nullptr && change.is_object() && target.is_string() && target.get<std::string>().starts_with("${"))
    target = Resolver(*config).resolve(target, at);
  if (config != nullptr && target.is_structured() && change.is_structured() && target.type() != change.type()) {
    throw InputError("{} is {} in the config, and an override can only replace it with another", dotted(at),
                     target.is_array() ? "a list" : "a section");
  }
  if (!target.is_object() || !change.is_object()) {
    target = change;
    return;
  }
  for (const auto& [key, value] : change.items()) {
    Path inner = at;
    inner.push_back(key);
    merge(target[key], value, config, inner);
  }
}

}  // namespace

YamlMapping load_config(const std::string& name) {
  if (std::optional<Json> config = built_in_config(name)) return {*std::move(config)};
  if (std::error_code unreadable; !fs::exists(name, unreadable))
    throw InputError("{}: is neither a file nor a built-in config; `tune ls` lists those", name);
  YamlMapping config = read_yaml_mapping(name);
  if (config.values.contains("config")) throw InputError("{}: a config can't have a key named `config`", name);
  return config;
}

Json with_overrides(Json config, std::span<const std::string> overrides) {
  constexpr size_t kLongestPath = 64;
  Json changes = Json::object();
  for (const std::string& argument : overrides) {
    if (text::valid_utf8_size(argument) < argument.size()) throw InputError("an override is not UTF-8; convert it");
    const size_t equals = argument.find('=');
    const bool removes = argument.starts_with('~');
    const std::string key = argument.substr(0, equals).substr(removes ? 1 : 0);
    Path path = split_path(key);
    if ((!removes && equals == std::string::npos) || argument.starts_with('-') || std::ranges::count(path, "") > 0 ||
        path.size() > kLongestPath)
      throw InputError("{}: after the recipe come only {}, key=value and ~key",
                       argument.substr(0, equals),  // The value is left out, since it may be a secret.
                       spell("config", "CONFIG"));
    if (removes) {
      remove_key(config, path, argument);
      continue;
    }
    if (has_component(member_of(config, key))) path.emplace_back(kComponent);
    Json change = read_value(key, argument.substr(equals + 1));
    for (auto name = path.rbegin(); name != path.rend(); ++name) change = Json::object({{*name, std::move(change)}});
    merge(changes, change);
  }
  merge(config, changes, &config);
  return config;
}

Json resolved(const Json& config) { return Resolver(config).resolve(config, {}); }

std::set<std::string> references_of(const Json& config, const std::vector<std::string>& keys) {
  Resolver resolver(config);
  for (const std::string& key : keys) resolver.resolve(config.at(key), {key});
  return resolver.references();
}

}  // namespace graft::torchtune
