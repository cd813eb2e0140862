// One repository on the hub: what to ask it, when to ask again, and what its refusals mean.
#pragma once

#include <string>

#include "base/error.h"
#include "hub/address.h"
#include "hub/http.h"
#include "hub/listing.h"

namespace graft::hub {

// The repository is missing, private or gated. The hub doesn't tell strangers which of the first two.
class Denied : public InputError {
 public:
  using InputError::InputError;
};

class NotFound : public Denied {
 public:
  using Denied::Denied;
};

// The hub refused the token, and shows no such repository without it.
class BadToken : public NotFound {
 public:
  using NotFound::NotFound;
};

class Remote {
 public:
  // With `has_fallback`, the first question is asked once and briefly.
  Remote(const Settings& settings, Address address, bool has_fallback);

  std::string commit();
  Listing listing(const std::string& commit);
  void download(const std::string& commit, const std::string& path, const Entry& entry, const fs::path& blob);

 private:
  struct Document {
    std::string text;
    std::string next_page;
  };

  Reply get(const Request& request);
  Document ask(const std::string& url);
  bool try_download(const std::string& url, const std::string& path, const Entry& entry, const fs::path& blob);
  std::string api_url(std::string_view question, const std::string& revision) const;
  [[noreturn]] void fail(const Reply& reply) const;
  [[noreturn]] void fail_as_gated() const;
  [[noreturn]] void fail_as_no_hub() const;

  Settings settings_;
  Address address_;
  Http http_;
  bool has_fallback_;
  bool has_answered_ = false;
  // Set once the hub has answered the token with 401. `token_fault_` is empty unless it also blamed the token.
  bool is_token_refused_ = false;
  std::string_view token_fault_;
};

}  // namespace graft::hub
