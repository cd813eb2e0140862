#include "hub/partial_blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <span>

#include "base/error.h"
#include "base/progress.h"

namespace graft::hub {

PartialBlob::PartialBlob(fs::path blob, Entry entry)
    : blob_(std::move(blob)),
      path_(blob_.string() + ".incomplete"),
      entry_(std::move(entry)),
      file_(path_, O_RDWR | O_CREAT),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  rewind();
  std::array<char, 1 << 16> buffer;
  ssize_t length = 0;
  while ((length = read(file_.descriptor(), buffer.data(), buffer.size())) > 0) {
    add_to_digest({buffer.data(), static_cast<size_t>(length)});
  }

  std::error_code unknown;
  const fs::space_info space = fs::space(path_, unknown);
  const auto available = static_cast<int64_t>(space.available);
  if (!unknown && space.capacity > 0 && available < entry_.size - size_) {
    throw Error("{}: {} more are needed but {} are free. Make room, or set HF_HUB_CACHE to a larger disk",
                blob_.parent_path().string(), format_bytes(entry_.size - size_), format_bytes(available));
  }
}

void PartialBlob::add_to_digest(std::string_view bytes) {
  EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  size_ += std::ssize(bytes);
}

void PartialBlob::write(std::string_view bytes) {
  file_.write(bytes);
  add_to_digest(bytes);
}

void PartialBlob::rewind() {
  lseek(file_.descriptor(), 0, SEEK_SET);
  size_ = 0;
  const bool in_git = entry_.lfs_sha256.empty();
  if (!digest_ || EVP_DigestInit_ex(digest_.get(), in_git ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    throw Error("OpenSSL offers no {}, which downloads are checked with", in_git ? "SHA-1" : "SHA-256");
  }
  if (!in_git) return;
  const std::string header = fmt::format("blob {}", entry_.size);
  EVP_DigestUpdate(digest_.get(), header.c_str(), header.size() + 1);  // Git's header ends in a NUL.
}

bool PartialBlob::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(digest_.get(), digest.data(), &length);
  std::string hash;
  for (const unsigned char byte : std::span(digest).first(length)) hash += fmt::format("{:02x}", byte);

  if (hash != entry_.blob() || lseek(file_.descriptor(), 0, SEEK_END) != entry_.size) {
    unlink(path_.c_str());
    return false;
  }
  file_.sync();
  const bool finished_by_another = !fs::exists(path_) && fs::exists(blob_);
  if (!finished_by_another) rename_durably(path_, blob_);
  return true;
}

}  // namespace graft::hub
