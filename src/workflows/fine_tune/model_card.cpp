#include "workflows/fine_tune/model_card.h"

#include <fmt/format.h>

#include <set>

#include "base/json.h"
#include "base/plural.h"

namespace graft::workflows {
namespace {

std::string loading_in_python(const ModelCard& card) {
  const char* model_class = card.is_multimodal ? "AutoModelForImageTextToText" : "AutoModelForCausalLM";
  if (!card.is_adapter) return fmt::format("model = transformers.{}.from_pretrained(folder)\n", model_class);
  std::string code = "base = peft.PeftConfig.from_pretrained(folder)\n";
  if (card.on_nf4) {
    code +=
        "nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=\"nf4\", "
        "bnb_4bit_use_double_quant=True)\n";
  }
  code += fmt::format(
      "model = transformers.{}.from_pretrained(os.path.expanduser(base.base_model_name_or_path), "
      "revision=base.revision{})\n",
      model_class, card.on_nf4 ? ", quantization_config=nf4" : "");
  if (card.grown_vocabulary) code += fmt::format("model.resize_token_embeddings({})\n", *card.grown_vocabulary);
  return code + "model = peft.PeftModel.from_pretrained(model, folder)\n";
}

// PEFT keeps the base's generation config, which may not have the token that the adapter learned to stop at.
std::string generating_in_python(const ModelCard& card) {
  return fmt::format(
      "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)\n"
      "stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id\n\n"
      "prompt = \"Hello\"\n{}"
      "output = model.generate(**inputs.to(model.device), eos_token_id=stops, max_new_tokens=256)\n"
      "print(tokenizer.decode(output[0, inputs[\"input_ids\"].shape[1] :], skip_special_tokens=True))\n",
      card.has_chat_template ? "chat = [{\"role\": \"user\", \"content\": prompt}]\n"
                               "inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, "
                               "return_dict=True, return_tensors=\"pt\")\n"
                             : "inputs = tokenizer(prompt, return_tensors=\"pt\")\n");
}

std::string using_elsewhere(const ModelCard& card) {
  if (card.base_is_gguf && card.is_adapter) {
    return "Or with llama.cpp, beside that same file:\n\n    graft export --adapter . --to gguf --output gguf\n"
           "    llama-server --model FILE.gguf --lora gguf/adapter.gguf\n";
  }
  return fmt::format("Or in Python:\n\n```python\n{}import transformers\n\nfolder = \".\"\n{}{}```\n",
                     card.is_adapter ? "import os\n\nimport peft\n" : "", loading_in_python(card),
                     card.has_tokenizer ? generating_in_python(card) : "");
}

// The hub refuses a card whose base_model is a local path.
std::string origins_on_hub(const ModelCard& card) {
  std::string lines;
  if (!card.base_repository.empty()) {
    lines = fmt::format("base_model: {}\nbase_model_relation: {}\n", Json(card.base_repository).dump(),
                        card.is_adapter ? "adapter" : "finetune");
  }
  std::set<std::string> data_sets;
  for (std::string_view source : card.data_sources) {
    if (!source.starts_with("hf://")) continue;
    source.remove_prefix(source.starts_with("hf://datasets/") ? 14 : 5);
    data_sets.emplace(source.substr(0, source.find_first_of("/@", source.find('/') + 1)));
  }
  return data_sets.empty() ? lines : fmt::format("{}datasets: {}\n", lines, Json(data_sets).dump());
}

}  // namespace

std::string ModelCard::markdown() const {
  const std::string how = objective.empty() ? method : method + ", " + objective;
  return fmt::format(
      "---\n{}library_name: {}\npipeline_tag: text-generation\ntags: [graft, {}]\n---\n\n"
      "Fine-tuned with Graft ({}) on {}, from:\n\n    {}\n\n"
      "`run.yaml` has every setting. To try it, run this in its folder:\n\n    graft generate --model .\n\n{}",
      origins_on_hub(*this), is_adapter ? "peft" : "transformers", how, how, counted(rows, "row"),
      Json(base_name).dump(), using_elsewhere(*this));
}

}  // namespace graft::workflows
