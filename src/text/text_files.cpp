#include "text/text_files.h"

#include <algorithm>
#include <map>

#include "base/checksum.h"
#include "base/error.h"
#include "text/chat/jinja/template.h"
#include "text/chat/template_files.h"
#include "text/own_files.h"
#include "text/tokenizer/files/save.h"
#include "text/tokenizer/files/source.h"

namespace graft::text {
namespace {

constexpr std::string_view kMoreTemplates = "additional_chat_templates";

// Maps each file's name in the new folder to the file that it copies.
std::map<fs::path, fs::path> files_in(const fs::path& folder) {
  check_text_links(folder);
  std::map<fs::path, fs::path> files;
  for (const std::string_view name : kTextFiles) {
    if (fs::exists(folder / name)) files[name] = folder / name;
  }
  if (const auto vocabulary = find_vocabulary_file(folder)) files[vocabulary->filename()] = *vocabulary;
  if (fs::is_directory(folder / kMoreTemplates)) {
    for (const auto& entry : fs::directory_iterator(folder / kMoreTemplates)) {
      if (entry.is_regular_file() && is_own_file(folder, entry.path()))
        files[kMoreTemplates / entry.path().filename()] = entry.path();
    }
  }
  return files;
}

struct Changes {
  std::map<fs::path, std::string> written;
  std::vector<fs::path> removed;  // Files or folders that would contradict the written ones.

  bool covers(const fs::path& name) const {
    return written.contains(name) || std::ranges::count(removed, *name.begin()) > 0;
  }
};

Changes changes_for(const fs::path& folder, const TextEdits& edits) {
  if (edits.empty()) return {};
  SavedTokenizer saved = save_tokenizer(folder, edits.added_tokens, edits.pad_token, edits.special_tokens);
  Changes changes{.removed = {"special_tokens_map.json", "added_tokens.json"}};
  const auto replace_template = [&](const fs::path& name, const std::optional<std::string>& text) {
    if (!text) return changes.removed.push_back(name);
    const std::string source(without_bom(*text));  // transformers would render a byte-order mark as text.
    if (source.find_first_not_of(" \t\r\n") == std::string::npos) {
      throw InputError("the new chat template is empty; give a file of Jinja, such as a model's chat_template.jinja");
    }
    const jinja::Template checked(source, "the new chat template");
    changes.written[name] = source;
  };
  if (edits.chat_template || edits.tool_use_template) {
    changes.removed.insert(changes.removed.end(), {"chat_template.json", kMoreTemplates});
    replace_template("chat_template.jinja", edits.chat_template);
    replace_template(fs::path(kMoreTemplates) / "tool_use.jinja", edits.tool_use_template);
    saved.config.erase("chat_template");
  }
  if (!edits.system.empty()) saved.config[kSystemPromptKey] = edits.system;
  changes.written["tokenizer.json"] = std::move(saved.tokenizer_json);
  changes.written["tokenizer_config.json"] = saved.config.dump(2) + "\n";
  return changes;
}

}  // namespace

void copy_text_files(const fs::path& from, const fs::path& to, const TextEdits& edits) {
  const Changes changes = changes_for(from, edits);  // This comes first, so that a bad edit writes nothing.
  const auto write = [&](const fs::path& name, std::string_view bytes) {
    fs::create_directories((to / name).parent_path());
    write_file(to / name, bytes);
  };
  for (const auto& [name, file] : files_in(from)) {
    if (!changes.covers(name)) write(name, MappedFile(file).bytes());
  }
  for (const fs::path& name : changes.removed) fs::remove_all(to / name);
  for (const auto& [name, bytes] : changes.written) write(name, bytes);
}

uint64_t text_files_checksum(const fs::path& folder) {
  uint64_t sum = 0;
  for (const auto& [name, file] : files_in(folder)) sum = checksum(name.string() + file_checksum(file), sum);
  return sum;
}

}  // namespace graft::text
