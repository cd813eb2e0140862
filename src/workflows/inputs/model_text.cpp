#include "workflows/inputs/model_text.h"

#include <set>

#include "base/settings.h"
#include "base/spelling.h"
#include "data/names.h"
#include "hub/hub.h"
#include "text/chat/chatml.h"
#include "text/own_files.h"
#include "text/text_files.h"
#include "text/tokenizer/files/load.h"
#include "workflows/inputs/model_folder.h"

namespace graft::workflows {
namespace {

bool has_tokenizer(const fs::path& folder) { return !folder.empty() && text::has_tokenizer(folder); }

bool has_template(const fs::path& folder) { return !folder.empty() && !text::read_template_files(folder).empty(); }

void add_named_stops(const fs::path& folder, std::set<int32_t>& tokens) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!fs::exists(folder / name)) continue;
    const Settings file = Settings::read(folder / name);
    const Settings settings = !file.has("eos_token_id") && file.has("text_config") ? file.nested("text_config") : file;
    for (const Json& id : settings.json().value("eos_token_id", Json())) {  // A number iterates as a list of one.
      settings.require(id.is_number_integer(), "eos_token_id", "a token id or a list of them");
      tokens.insert(id.get<int32_t>());
    }
  }
}

std::vector<int32_t> named_stops(const fs::path& base, const fs::path& adapter) {
  std::set<int32_t> tokens;
  add_named_stops(base, tokens);
  if (!adapter.empty()) add_named_stops(adapter, tokens);
  return {tokens.begin(), tokens.end()};
}

struct ChosenTemplate {
  text::TemplateFiles files;
  std::string name;
  std::vector<std::string> special_tokens;  // The special tokens that the template writes, where they are known.
};

ChosenTemplate template_of_model(const std::string& name) {
  const hub::ModelFolder model = find_model(name, hub::ModelFiles::kWithoutWeights);
  text::check_text_links(model.path);
  ChosenTemplate chosen{text::read_template_files(model.path), model.pinned()};
  if (chosen.files.empty()) throw InputError("{}: that model has no chat template", spell("chat-template", name));
  if (!has_tokenizer(model.path)) return chosen;
  const auto tokenizer = text::Tokenizer::load(model.path);
  const std::string& source = (chosen.files.standard ? chosen.files.standard : chosen.files.tool_use)->text;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.is_special(id) && source.find(tokenizer.decode({id})) != std::string::npos)
      chosen.special_tokens.push_back(tokenizer.decode({id}));
  }
  return chosen;
}

ChosenTemplate choose_template(const std::string& name, const text::Tokenizer& tokenizer) {
  if (name == text::kChatMlName) {
    return {{.standard = text::TemplateSource{text::chatml_template(tokenizer), name}},
            name,
            {text::kChatMlMarkers.begin(), text::kChatMlMarkers.end()}};
  }
  const fs::path path = name;
  const bool is_hub_name = std::ranges::count(name, '/') == 1 && path.is_relative() && !fs::exists(path.parent_path());
  const bool is_remote =
      name.find("://") != std::string::npos ||
      (is_hub_name && !data::is_one_of(path.extension().string(), {".jinja", ".jinja2", ".j2", ".txt"}));
  if (fs::is_directory(path) || is_remote) return template_of_model(name);
  if (!fs::exists(path))
    throw InputError("{}: no such file; give a file of Jinja, a model, or chatml", spell("chat-template", name));
  return {{.standard = text::TemplateSource{std::string(without_bom(read_file(path))), name}}, fs::absolute(path)};
}

Json template_arguments(const std::string& option, const text::ChatTemplate* chat_template) {
  if (option.empty()) return Json::object();
  const Json arguments = parse_json(option, spell("chat-template-kwargs"));
  if (!arguments.is_object())
    throw InputError(R"({}: must be an object, such as '{{"enable_thinking": false}}')", spell("chat-template-kwargs"));
  for (const auto& [name, value] : arguments.get_ref<const Json::object_t&>()) {
    if (data::is_one_of(name, {"messages", "add_generation_prompt"}))
      throw InputError("{}: {:?} comes from each chat; leave it out", spell("chat-template-kwargs"), name);
    if (chat_template == nullptr || !chat_template->reads(name))
      throw InputError("{}: the model's chat template has no argument {:?}; leave it out",
                       spell("chat-template-kwargs"), name);
  }
  return arguments;
}

}  // namespace

void TextSpec::declare_template(Options& options) {
  // A resumed run compares the tokenised rows instead of these options.
  options.insert(
      options.end(),
      {{.name = "chat-template",
        .target = &chat_template,
        .help = "Replaces the model's chat template: a file of Jinja, another model's, or the built-in chatml",
        .placeholder = "FILE|MODEL|chatml",
        .affects_result = false},
       {.name = "chat-template-kwargs",
        .target = &chat_template_kwargs,
        .help = R"(The template's arguments where a chat has none of its own: '{"enable_thinking": false}')",
        .placeholder = "JSON",
        .affects_result = false},
       {.name = "system",
        .target = &system,
        .help = "The system prompt of chats that have none",
        .placeholder = "TEXT",
        .affects_result = false}});
}

void TextSpec::declare_tokens(Options& options) {
  adds_template_tokens = true;
  options.insert(options.end(), {{.name = "add-tokens",
                                  .target = &add_tokens,
                                  .help = "Tokens whose rows train; those that the tokenizer lacks are added",
                                  .placeholder = "TEXT"},
                                 {.name = "pad-token",
                                  .target = &pad_token,
                                  .help = "The saved tokenizer's padding token, added if need be",
                                  .placeholder = "TEXT"}});
}

ModelText load_model_text(const fs::path& base, const fs::path& adapter, const TextSpec& spec) {
  for (const fs::path& folder : {base, adapter}) text::check_text_links(folder);
  text::TextEdits edits{spec.add_tokens, spec.pad_token};
  const bool has_defaults = !spec.system.empty() || !spec.chat_template_kwargs.empty();
  ModelText text{.folder = has_tokenizer(adapter) ? adapter : base};
  if (!has_tokenizer(text.folder)) {
    if (edits.empty() && spec.chat_template.empty() && !has_defaults) return text;
    throw InputError("{}: has no tokenizer for {}, {}, {} or {} to change", base.string(), spell("chat-template"),
                     spell("system"), spell("add-tokens"), spell("pad-token"));
  }
  auto tokenizer = text::Tokenizer::load(text.folder);
  text.first_new_token = tokenizer.size();

  const fs::path& owner = has_template(adapter) ? adapter : base;
  ChosenTemplate chosen = spec.chat_template.empty() ? ChosenTemplate{text::read_template_files(owner)}
                                                     : choose_template(spec.chat_template, tokenizer);
  text.template_name = chosen.name;
  for (const std::string& token : chosen.special_tokens) {
    if (spec.adds_template_tokens && !tokenizer.find(token)) edits.special_tokens.push_back(token);
  }
  if (chosen.files.empty()) {
    template_arguments(spec.chat_template_kwargs, nullptr);
    edits.system = spec.system;
  } else if (has_defaults || !spec.chat_template.empty() || owner != text.folder) {
    const text::ChatTemplate chat_template(chosen.files, tokenizer);
    const text::TemplateFiles changed =
        chat_template.with_defaults(spec.system, template_arguments(spec.chat_template_kwargs, &chat_template));
    if (changed.standard) edits.chat_template = changed.standard->text;
    if (changed.tool_use) edits.tool_use_template = changed.tool_use->text;
  }
  if (!edits.empty()) {
    text.edited = std::make_shared<const TemporaryFolder>();
    text::copy_text_files(text.folder, text.edited->path(), edits);
    text.folder = text.edited->path();
    tokenizer = text::Tokenizer::load(text.folder);
  }
  text::TemplateFiles templates = text::read_template_files(text.folder);
  templates.date = spec.date;
  // Errors name the template that the user knows, and not its temporary copy.
  if (templates.standard && chosen.files.standard) templates.standard->place = chosen.files.standard->place;
  if (templates.tool_use && chosen.files.tool_use) templates.tool_use->place = chosen.files.tool_use->place;
  text.format.emplace(tokenizer, templates, named_stops(base, adapter));
  text.format->note_files_in(text.folder);
  text.stops = text.format->stops;
  return text;
}

}  // namespace graft::workflows
