#include "model/families/multimodal.h"

namespace graft::model::families {

Settings text_settings(const Settings& settings, bool usually_tied) {
  const Settings text = settings.has("text_config") ? settings.nested("text_config") : settings;
  Json json = text.json();
  json["tie_word_embeddings"] = settings.get("tie_word_embeddings", text.get("tie_word_embeddings", usually_tied));
  return {std::move(json), text.place()};
}

void nest_text_tower(Config& config, const TowerLayout& layout) {
  const std::string loaded_text = "model.language_model.";
  ModuleNames& names = config.names;
  for (std::string* name : {&names.tokens, &names.blocks, &names.final_norm})
    name->replace(0, names.body.size(), layout.text);
  names.body = layout.text;
  names.head = layout.head;
  for (const std::string& tower : layout.towers) {
    names.carried.push_back(tower);
    names.stored_prefixes.emplace_back(tower.starts_with("model.") ? tower : "model." + tower, tower);
  }
  names.stored_prefixes.emplace_back(loaded_text, layout.text);
  names.stored_prefixes.emplace_back("lm_head", layout.head);
  names.stored_prefixes.emplace_back("model.", layout.text);  // As when only the text model was loaded.
  names.loaded_prefixes = {{layout.text, loaded_text}, {layout.head, "lm_head"}};
  config.is_multimodal = true;
  if (config.exports.vllm == VllmLora::kBlocksAndTables) config.exports.vllm = VllmLora::kBlocks;
}

std::vector<int32_t> rope_axes(const Settings& text, const std::vector<int32_t>& usual) {
  const Settings parameters = rope_parameters(text, 1);
  const Json axes = parameters.has("mrope_section") ? parameters.json()["mrope_section"] : Json(usual);
  const auto is_count = [](const Json& each) { return each.is_number_integer() && each >= 0 && each < 1 << 20; };
  parameters.require(axes.is_array() && axes.size() == 3 && std::ranges::all_of(axes, is_count), "mrope_section",
                     "a list of three counts");
  return axes.get<std::vector<int32_t>>();
}

}  // namespace graft::model::families
