// The Modelfile with which Ollama imports a GGUF export.
#include "base/error.h"
#include "export/gguf.h"
#include "export/gguf/ollama_template.h"
#include "export/gguf/prompts.h"
#include "text/tokenizer/files/load.h"

namespace graft::exporting {

std::optional<std::string> ollama_modelfile(const Source& source, const std::string& model_file,
                                            const std::string& adapter_file) {
  if (!text::has_tokenizer(source.text_folder)) return std::nullopt;
  const text::Tokenizer tokenizer = text::Tokenizer::load(source.text_folder);
  const std::optional<text::ChatTemplate> chat_template =
      text::ChatTemplate::load(source.text_folder, tokenizer, source.stops);
  if (!chat_template) return std::nullopt;

  // The model's file decides whether Ollama adds BOS, and for an adapter that file is the base's.
  const fs::path& of_model =
      adapter_file.empty() || !text::has_tokenizer(source.base_folder) ? source.text_folder : source.base_folder;
  const gguf::Prompts prompts = gguf::read_prompts(of_model, text::Tokenizer::load(of_model));
  const bool adds_bos = std::get<bool>(prompts.switches.at("tokenizer.ggml.add_bos_token"));
  const auto in_go = gguf::ollama_template(*chat_template, adds_bos ? tokenizer.special_tokens().bos.value_or("") : "");
  if (!in_go) return std::nullopt;

  // A Modelfile has no escapes, so a value can't hold a quote or a line break.
  const auto is_writable = [](std::string_view value) {
    return !value.empty() && value.find_first_of("\"\r\n") == std::string_view::npos;
  };
  if (!is_writable(model_file)) return std::nullopt;
  std::string text = fmt::format("FROM \"{}\"\n", model_file);
  if (!adapter_file.empty()) text += fmt::format("ADAPTER \"{}\"\n", adapter_file);
  text += fmt::format("TEMPLATE \"\"\"{}\"\"\"\n", *in_go);
  for (const int32_t id : source.stops) {
    if (id < 0 || id >= tokenizer.size() || !tokenizer.is_added(id)) continue;
    if (const std::string stop = tokenizer.decode({id}); is_writable(stop))
      text += fmt::format("PARAMETER stop \"{}\"\n", stop);
  }
  return text + "PARAMETER repeat_penalty 1\n";  // Ollama's default of 1.1 would change even a greedy reply.
}

}  // namespace graft::exporting
