#include "hub/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "base/log.h"
#include "hub/remote.h"
#include "hub/s3.h"
#include "hub/settings.h"
#include "hub/snapshot.h"

namespace graft::hub {
namespace {

ModelFolder fetch_model(const Address& address, ModelFiles files) {
  const Snapshot snapshot =
      fetch_snapshot(address, [&](const Contents& contents) { return select_model_files(address, contents, files); });
  if (!snapshot.selection.note.empty()) log::warn("{}: {}", address.uri(), snapshot.selection.note);
  if (address.path.empty()) return {snapshot.folder, address.name, snapshot.commit};
  return {snapshot.folder / address.path, address.name + "/" + address.path, snapshot.commit};
}

// S3 has no commits, so the model can't be pinned. Like a local folder, it is whatever the address holds at the time.
ModelFolder fetch_s3_model(std::string uri, ModelFiles files) {
  const Snapshot snapshot = fetch_s3_snapshot(uri, [&](const Address& address, const Contents& contents) {
    if (!address.path.empty()) throw InputError("{}: is not a folder. Name the model's folder instead", uri);
    return select_model_files(address, contents, files);
  });
  while (uri.ends_with('/')) uri.pop_back();
  return {snapshot.folder, uri};
}

std::optional<ModelFolder> local_model(const std::string& source) {
  std::error_code error;
  // Links stay as written: a run should remember /models/current, not where that points on this machine.
  fs::path path = fs::absolute(expand_home(source), error);
  const fs::file_status status = fs::status(path, error);
  if (error == std::errc::permission_denied) throw InputError("{}: can't be read: {}", source, error.message());
  if (!fs::exists(status)) return std::nullopt;
  // Ollama's files have no extension, so a GGUF file is told by its first bytes.
  if (!fs::is_directory(status) && !(fs::is_regular_file(status) && MappedFile(path).bytes().starts_with("GGUF")))
    throw InputError("{}: is a file, but not a GGUF file. Name the model's folder instead", source);
  if (const fs::path normal = path.lexically_normal(); fs::equivalent(normal, path, error)) path = normal;
  if (!path.has_filename()) path = path.parent_path();
  return ModelFolder{path, path.string()};
}

}  // namespace

std::string ModelFolder::pinned() const {
  if (revision.empty()) return name;
  return fmt::format("{}{}@{}{}", kScheme, repository(), revision, name.substr(repository().size()));
}

ModelFolder resolve_model(const std::string& source, ModelFiles files) {
  if (source.starts_with(kS3Scheme)) return fetch_s3_model(source, files);
  if (source.starts_with(kScheme)) {
    std::string_view text = std::string_view(source).substr(kScheme.size());
    if (text.ends_with('/')) text.remove_suffix(1);
    const auto address = parse_address(text, RepoKind::kModel);
    if (!address) throw InputError("{}: is not of the form hf://owner/name[@revision][/FILE.gguf]", source);
    return fetch_model(*address, files);
  }
  if (const auto folder = local_model(source)) return *folder;

  const auto address = parse_address(source, RepoKind::kModel);
  if (source.ends_with(".gguf") && (!address || address->path.empty()))
    throw InputError("{}: no such file. A file on the hub is written hf://owner/name/FILE.gguf", source);
  if (!address) throw InputError("{}: no such folder. A model on the hub is written owner/name", source);
  try {
    return fetch_model(*address, files);
  } catch (const BadToken&) {
    throw;
  } catch (const NotFound& error) {
    throw InputError("{}: is neither a folder nor on the hub. {}", source, error.what());
  } catch (const Unreachable& error) {
    throw Unreachable("{}: is not a folder. {}", source, error.what());
  }
}

std::string a_few(const std::vector<std::string>& names) {
  constexpr size_t kShown = 4;
  if (names.empty()) return "nothing";
  const std::string more = names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "";
  return fmt::format("{}{}", fmt::join(std::span(names).first(std::min(kShown, names.size())), ", "), more);
}

}  // namespace graft::hub
