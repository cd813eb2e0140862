// A model's tokenizer, chat template and stop tokens, with the changes that the options ask for.
#pragma once

#include <memory>

#include "data/text_format.h"
#include "options/option.h"

namespace graft::workflows {

struct TextSpec {
  std::string chat_template;  // A file, a model or "chatml".
  std::string chat_template_kwargs;
  std::string system;
  std::vector<std::string> add_tokens;
  std::string pad_token;
  std::string date;                   // See TemplateFiles::date. No option sets it.
  bool adds_template_tokens = false;  // Whether the tokenizer gains the special tokens that the template needs.

  void declare_template(Options& options);
  // Adds the options for new tokens, for a workflow that can grow the embedding.
  void declare_tokens(Options& options);
};

struct ModelText {
  std::optional<data::TextFormat> format;         // Empty without a tokenizer.
  fs::path folder;                                // The folder that holds the tokenizer's and the template's files.
  std::vector<int32_t> stops;                     // Every token that either folder says ends a reply or a turn.
  int32_t first_new_token = 0;                    // The tokenizer's size before the options added to it.
  std::string template_name;                      // The chosen template, in a form that means the same from any folder.
  std::shared_ptr<const TemporaryFolder> edited;  // Owns `folder`, if that is an edited copy.
};

// An adapter's own tokenizer and template each win over the base's. `adapter` may be empty. The system prompt and the
// template's arguments become part of the template, which is how a run and its exports remember them.
ModelText load_model_text(const fs::path& base, const fs::path& adapter, const TextSpec& spec);

}  // namespace graft::workflows
