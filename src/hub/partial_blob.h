#pragma once

#include <openssl/types.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/files.h"
#include "hub/listing.h"

namespace graft::hub {

// A blob that is being downloaded to BLOB.incomplete. It is hashed as it grows, and resumed if an earlier process left
// the file.
//
// Bytes are written at their offsets, never appended, and the file is never shortened. So where locks don't work
// (some cluster file systems), two writers put the same bytes in the same places.
class PartialBlob {
 public:
  PartialBlob(fs::path blob, Entry entry);

  int64_t size() const { return size_; }
  void write(std::string_view bytes);
  void rewind();
  // Renames the file to the blob if its size and hash are right. Otherwise deletes it and returns false.
  bool finish();

 private:
  void add_to_digest(std::string_view bytes);

  fs::path blob_;
  fs::path path_;
  Entry entry_;
  File file_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> digest_;
  int64_t size_ = 0;
};

}  // namespace graft::hub
