#pragma once

#include <openssl/types.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/files.h"
#include "hub/listing.h"

namespace graft::hub {

// A blob on its way: BLOB.incomplete, hashed as it grows, and continued if an earlier process left one.
//
// Bytes are written at their offsets, never appended, and the file is never shortened. So where locks don't work
// (some cluster file systems), two writers put the same bytes in the same places.
class PartialBlob {
 public:
  PartialBlob(fs::path blob, Entry entry);

  int64_t size() const { return size_; }
  void write(std::string_view bytes);
  void rewind();
  // Becomes the blob if size and hash are right; otherwise deletes itself and returns false.
  bool finish();

 private:
  void count(std::string_view bytes);

  fs::path blob_;
  fs::path path_;
  Entry entry_;
  File file_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> digest_;
  int64_t size_ = 0;
};

}  // namespace graft::hub
