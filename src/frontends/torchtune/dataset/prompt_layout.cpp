#include "frontends/torchtune/dataset/prompt_layout.h"

#include <ranges>

#include "base/error.h"
#include "text/chat/jinja/unicode.h"
#include "text/tokenizer/files/source.h"
#include "text/tokenizer/parts.h"

namespace graft::torchtune {
namespace {

// The special tokens, in the order of their ids, which come after the vocabulary's. Unneeded ones are left empty.
constexpr std::string_view kLlamaSpecials[] = {"<|begin_of_text|>",   "<|end_of_text|>",   "", "",          "", "",
                                               "<|start_header_id|>", "<|end_header_id|>", "", "<|eot_id|>"};
constexpr std::string_view kQwenSpecials[] = {
    "<|endoftext|>",  "<|im_start|>",   "<|im_end|>",    "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>",
    "<|box_end|>",    "<|quad_start|>", "<|quad_end|>",  "<|vision_start|>",     "<|vision_end|>",     "<|vision_pad|>",
    "<|image_pad|>",  "<|video_pad|>",  "<tool_call>",   "</tool_call>",         "<|fim_prefix|>",     "<|fim_middle|>",
    "<|fim_suffix|>", "<|fim_pad|>",    "<|repo_name|>", "<|file_sep|>"};

// Only the files that the config names count, whatever is beside them, so they are read from a folder of their own.
text::Tokenizer load_vocabulary(const TokenizerSettings& settings) {
  const TemporaryFolder folder;
  const auto link = [&](const char* key, const fs::path& file, const char* name) {
    if (!fs::is_regular_file(file)) throw InputError("tokenizer.{}: {} is not a file", key, file.string());
    fs::create_symlink(fs::absolute(file), folder.path() / name);
  };
  if (settings.family == Family::kQwen) {
    link("path", settings.path, "vocab.json");
    link("merges_file", settings.merges_file, "merges.txt");
    write_json(folder.path() / "tokenizer_config.json", {{"tokenizer_class", "Qwen2Tokenizer"}});
  } else {
    link("path", settings.path, "tokenizer.model");
  }
  try {
    const auto parts = std::make_shared<text::TokenizerParts>(text::read_tokenizer_source(folder.path()));
    parts->added = {};
    parts->raw_tokens = {};
    parts->normalized_tokens = {};
    return text::Tokenizer(parts);
  } catch (const InputError& error) {
    std::string cause = error.what();
    if (cause.starts_with(folder.path().string())) cause.erase(0, folder.path().string().size() + 1);
    throw InputError("tokenizer.path={}: {}", settings.path.string(), cause);
  }
}

}  // namespace

PromptLayout::PromptLayout(const TokenizerSettings& settings)
    : settings_(settings), tokenizer_(load_vocabulary(settings)) {
  if (const std::string file = settings.special_tokens_path; !file.empty()) {
    for (const text::Node& token : text::Node::parse(without_bom(read_file(file)), file)["added_tokens"].items())
      specials_.emplace(token["content"].string(), token["id"].index());
  } else {
    using Names = std::span<const std::string_view>;
    int32_t id = tokenizer_.size();
    for (const std::string_view name : settings.family == Family::kQwen ? Names(kQwenSpecials) : Names(kLlamaSpecials))
      specials_.emplace(name, tokenizer_.find(name).value_or(id++));
  }
  specials_.erase("");
}

int32_t PromptLayout::special(std::string_view name) const {
  if (const auto found = specials_.find(name); found != specials_.end()) return found->second;
  throw InputError("tokenizer.special_tokens_path: {} lacks {}", settings_.special_tokens_path.string(), name);
}

void PromptLayout::add_plain(std::string_view text, Ids& ids) const {
  std::ranges::copy(tokenizer_.encode(text, text::Tokenizer::Specials::kNone).ids, std::back_inserter(ids));
}

void PromptLayout::add_with_specials(std::string_view text, Ids& ids) const {
  while (!text.empty()) {
    size_t start = text.size();
    const decltype(specials_)::value_type* first = nullptr;
    for (const auto& token : std::views::reverse(specials_)) {  // Of two that start together, the longer wins.
      if (const size_t at = text.find(token.first); at < start) std::tie(start, first) = std::pair(at, &token);
    }
    add_plain(text.substr(0, start), ids);
    if (first == nullptr) return;
    ids.push_back(first->second);
    text.remove_prefix(start + first->first.size());
  }
}

void PromptLayout::add_llama_turn(const Turn& turn, Ids& ids) const {
  ids.push_back(special("<|start_header_id|>"));
  add_plain(turn.role, ids);
  ids.push_back(special("<|end_header_id|>"));
  add_plain("\n\n", ids);
  for (const std::string_view part : turn.parts)
    add_plain(jinja::without_trailing_space(part.substr(jinja::skip_space(part))), ids);
  ids.push_back(special("<|eot_id|>"));
}

void PromptLayout::add_qwen_turn(const Turn& turn, bool is_last, Ids& ids) const {
  ids.push_back(special("<|im_start|>"));
  add_plain(turn.role + "\n", ids);
  for (const std::string& part : turn.parts) add_with_specials(part, ids);
  if (!is_last || turn.role != "assistant") {
    ids.push_back(special("<|im_end|>"));
    add_plain("\n", ids);
  }
  if (is_last) ids.push_back(special("<|im_end|>"));
}

PromptLayout::Sample PromptLayout::encode(const std::vector<Turn>& turns) const {
  const bool llama = settings_.family == Family::kLlama;
  const int32_t end = special(llama ? "<|end_of_text|>" : "<|im_end|>");
  Sample sample;
  Ids& ids = sample.example.ids;
  Ids& labels = sample.example.labels;
  const auto label_the_rest = [&](bool trained) {
    while (labels.size() < ids.size()) labels.push_back(trained ? ids[labels.size()] : data::kIgnored);
  };
  if (llama) ids.push_back(special("<|begin_of_text|>"));
  label_the_rest(false);
  for (const Turn& turn : turns) {
    llama ? add_llama_turn(turn, ids) : add_qwen_turn(turn, &turn == &turns.back(), ids);
    label_the_rest(turn.trained);
  }
  if (llama) ids.push_back(end);
  label_the_rest(false);
  // torchtune 0.6.1 masks the last token even of a row that fits. That is Qwen's stop token, which must be learned.
  if (const auto limit = settings_.max_seq_len; limit && std::ssize(ids) > *limit) {
    sample.cut = true;
    ids.resize(*limit);
    labels.resize(*limit);
    ids.back() = end;
    labels.back() = data::kIgnored;
  }
  ids.shrink_to_fit();
  labels.shrink_to_fit();
  return sample;
}

}  // namespace graft::torchtune
