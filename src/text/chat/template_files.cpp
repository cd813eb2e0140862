#include "text/chat/template_files.h"

#include "base/error.h"
#include "base/json.h"

namespace graft::text {
namespace {

Json read_object(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json object = read_json(path);
  if (!object.is_object()) throw InputError("{}: expected a JSON object", path.string());
  return object;
}

std::optional<TemplateSource> read_source(const fs::path& path) {
  if (!fs::exists(path)) return std::nullopt;
  return TemplateSource{std::string(without_bom(read_file(path))), path.string()};
}

void add_named(const Json& name, const Json& text, const std::string& place, TemplateFiles& files) {
  if (!name.is_string() || !text.is_string()) {
    throw InputError("{}: expected a string, or a list of objects with a name and a template", place);
  }
  if (name == "default") files.standard = {text.get<std::string>(), place};
  if (name == "tool_use") files.tool_use = {text.get<std::string>(), place + ".tool_use"};
}

void add_templates(const Json& config, const fs::path& path, TemplateFiles& files) {
  const Json entry = config.value("chat_template", Json());
  if (entry.is_null() || entry.empty()) return;
  const std::string place = path.string() + ": chat_template";
  if (!entry.is_structured()) return add_named("default", entry, place, files);
  for (auto item = entry.begin(); item != entry.end(); ++item) {
    if (entry.is_object()) {
      add_named(item.key(), *item, place, files);
    } else {
      const Json named = item->is_object() ? *item : Json::object();
      add_named(named.value("name", Json()), named.value("template", Json()), place, files);
    }
  }
  if (files.empty()) throw InputError("{}: no template is named 'default'; name one so", place);
}

void add_tokens(const Json& config, TemplateFiles& files) {
  if (!config.is_object()) return;
  for (const auto& [name, entry] : config.get_ref<const Json::object_t&>()) {
    const Json& token = entry.is_object() && entry.contains("content") ? entry["content"] : entry;
    if (name.ends_with("_token") && token.is_string()) files.tokens.emplace_back(name, token.get<std::string>());
  }
}

}  // namespace

TemplateFiles read_template_files(const fs::path& model_folder) {
  TemplateFiles files;
  files.standard = read_source(model_folder / "chat_template.jinja");
  files.tool_use = read_source(model_folder / "additional_chat_templates" / "tool_use.jinja");
  const Json config = read_object(model_folder / "tokenizer_config.json");
  if (files.empty()) add_templates(config, model_folder / "tokenizer_config.json", files);
  // transformers reads this file for processors only, so it comes last.
  if (const fs::path legacy = model_folder / "chat_template.json"; files.empty()) {
    add_templates(read_object(legacy), legacy, files);
  }
  if (const Json system = config.value(kSystemPromptKey, Json()); system.is_string()) files.system = system;
  add_tokens(config, files);
  add_tokens(config.value("extra_special_tokens", Json()), files);
  return files;
}

}  // namespace graft::text
