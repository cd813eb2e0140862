#include "server/models.h"

#include <algorithm>
#include <ctime>

#include "base/checksum.h"
#include "base/log.h"
#include "server/api/api_error.h"
#include "text/text_files.h"

namespace graft::server {
namespace {

constexpr size_t kLongestName = 256;

void check_name(const std::string& name) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7F; };
  if (name.empty() || name.size() > kLongestName || std::ranges::any_of(name, is_control)) {
    throw InputError("an adapter's name must have 1 to {} bytes, and no control character", kLongestName);
  }
}

[[noreturn]] void refuse_unknown(const std::string& param, const std::string& name) {
  throw ApiError({404, param, "model_not_found"}, "there is no {} named {:?}; /v1/models lists them",
                 param == "model" ? "model" : "adapter", name.substr(0, kLongestName));
}

}  // namespace

Models::Models(const Settings& settings, const infer::Engine& engine)
    : settings_(settings),
      engine_(engine),
      base_{.name = settings.model_names.at(0),
            .root = settings.model_root,
            .created = std::time(nullptr),
            .vocabulary = engine.vocabulary(),
            .text = std::make_shared<Text>(settings.load_text({}))} {}

bool Models::names_base(const std::string& name) const { return std::ranges::count(settings_.model_names, name) > 0; }

ServedModel Models::find(const std::string& name) const {
  if (names_base(name)) return base_;
  const std::lock_guard lock(mutex_);
  auto found = std::ranges::find(adapters_, name, &ServedModel::name);
  if (found == adapters_.end() && (name.empty() || name == settings_.default_alias)) {
    if (settings_.default_adapter.empty()) return base_;
    found = std::ranges::find(adapters_, settings_.default_adapter, &ServedModel::name);
  }
  if (found == adapters_.end()) refuse_unknown("model", name.empty() ? settings_.default_adapter : name);
  return *found;
}

Json Models::list() const {
  Json result;
  result["object"] = "list";
  const auto describe = [&](const ServedModel& model) {
    Json& entry = result["data"].emplace_back();
    entry["id"] = model.name;
    entry["object"] = "model";
    entry["created"] = model.created;
    entry["owned_by"] = "graft";
    entry["root"] = model.root;
    entry["parent"] = model.adapter ? Json(base_.name) : Json();
    entry["max_model_len"] = engine_.limits().context;
    entry["permission"] = Json::array();
  };
  const std::lock_guard lock(mutex_);
  const auto first = std::ranges::find(adapters_, settings_.default_adapter, &ServedModel::name);
  if (first != adapters_.end()) describe(*first);
  describe(base_);
  for (const ServedModel& adapter : adapters_) {
    if (adapter.name != settings_.default_adapter) describe(adapter);
  }
  return result;
}

std::shared_ptr<const Text> Models::text_of(const fs::path& folder) {
  uint64_t key = text::text_files_checksum(folder);
  for (const char* name : {"generation_config.json", "config.json"}) {  // They give stop tokens and sampling defaults.
    if (fs::exists(folder / name)) key = checksum(name + file_checksum(folder / name), key);
  }
  if (key == 0) return base_.text;
  std::erase_if(texts_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Text> text = texts_[key].lock();
  if (!text) texts_[key] = text = std::make_shared<Text>(settings_.load_text(folder));
  return text;
}

std::optional<std::string> Models::add(const std::string& name, const fs::path& folder, bool may_replace) {
  check_name(name);
  if (names_base(name)) throw InputError("{:?} is the base model's name; give the adapter another", name);
  const std::lock_guard changing(changing_);
  const auto old = std::ranges::find(adapters_, name, &ServedModel::name);
  if (old != adapters_.end() && !may_replace) {
    throw InputError("an adapter named {:?} is already loaded; give another name, or replace it with load_inplace",
                     name);
  }
  const auto adapter = engine_.check_adapter(name, folder);
  ServedModel model{name, folder.string(), std::time(nullptr), adapter->vocabulary, text_of(folder), adapter};
  auto warning = settings_.warning_about ? settings_.warning_about(folder) : std::nullopt;
  if (warning) log::warn("adapter {}: {}", name, *warning);

  const std::lock_guard lock(mutex_);
  (old == adapters_.end() ? adapters_.emplace_back() : *old) = std::move(model);
  return warning;
}

void Models::remove(const std::string& name) {
  const std::lock_guard changing(changing_);
  const std::lock_guard lock(mutex_);
  if (std::erase_if(adapters_, [&](const ServedModel& model) { return model.name == name; }) == 0) {
    refuse_unknown("lora_name", name);
  }
}

}  // namespace graft::server
