// The folder in which token files are kept from run to run.
#pragma once

#include <string>

#include "data/readers/spool.h"

namespace graft::data {

// Returns $GRAFT_TOKEN_CACHE, or `tokens` in Graft's cache. Empty if that variable is "off".
fs::path token_cache_folder();

// The cached token file for one key. Any number of processes may use the folder at once, and anyone may delete what is
// in it.
class CachedTokens {
 public:
  CachedTokens(fs::path folder, const std::string& key) : folder_(std::move(folder)), stem_(folder_ / key) {}
  CachedTokens(const CachedTokens&) = delete;
  CachedTokens& operator=(const CachedTokens&) = delete;
  ~CachedTokens();

  // Returns no descriptor if there is no such file. A file isn't evicted while it is open.
  Descriptor open() const;
  // Waits until no other process is writing the file. That only saves work: two writers do each other no harm.
  void lock_for_writing();
  // Makes room for a new file, which open() can't see until keep(). If the folder can't be written, warns and gives a
  // temporary file.
  Spool start();
  void keep();

 private:
  fs::path folder_;
  std::string stem_;
  Descriptor write_lock_;
  std::string partial_;
};

}  // namespace graft::data
