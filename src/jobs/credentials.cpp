#include "jobs/credentials.h"

#include <algorithm>

namespace graft::jobs {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_name_letter(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
}

size_t end_of_name(std::string_view text, size_t begin) {
  return std::find_if_not(text.begin() + begin, text.end(), is_name_letter) - text.begin();
}

// "--hf-token", "HF_TOKEN" and "hfToken" all give {"hf", "token"}.
Words parts_of_name(std::string_view name) {
  Words parts(1);
  for (size_t at = 0; at < name.size(); ++at) {
    const auto letter = static_cast<unsigned char>(name[at]);
    const bool starts_part =
        std::isupper(letter) != 0 && at > 0 && std::islower(static_cast<unsigned char>(name[at - 1])) != 0;
    if (starts_part || std::isalnum(letter) == 0) parts.emplace_back();
    if (std::isalnum(letter) != 0) parts.back() += static_cast<char>(std::tolower(letter));
  }
  std::erase(parts, "");
  return parts;
}

bool names_credential(std::string_view name) {
  const Words parts = parts_of_name(name);
  for (size_t at = 0; at < parts.size(); ++at) {
    const std::string& part = parts[at];
    if (among(part, {"apikey", "auth", "authorization", "bearer", "cookie", "credential", "credentials", "creds", "dsn",
                     "pass", "passphrase", "passwd", "pat", "pwd", "sas", "secret", "secrets"}) ||
        part.ends_with("password"))
      return true;
    // The `key=` of a Python sort and a tokenizer's special tokens, such as eos_token, are not credentials.
    if (part == "key" && name != "key") return true;
    if (part.ends_with("token") &&
        !(at > 0 && among(parts[at - 1], {"bos", "cls", "eod", "eos", "mask", "pad", "per", "sep", "unk"})))
      return true;
  }
  return false;
}

// The prefixes are those of Hugging Face, GitHub, GitLab, OpenAI, Slack, AWS, Google, W&B and JSON web tokens.
bool has_shape_of_token(std::string_view name) {
  constexpr size_t kShortestToken = 16;
  if (name.size() < kShortestToken) return false;
  const auto is_random_letter = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  if (name.starts_with("hf_")) return std::ranges::all_of(name.substr(3), is_random_letter);
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "sk-", "xox",
                                              "AKIA", "ASIA", "AIza", "wandb_v1_", "eyJ"},
      [&](std::string_view prefix) { return name.starts_with(prefix); });
}

// This also finds credentials inside a shell or Python script: `--token x`, `TOKEN=x`, `'token': 'x'`, `Authorization:
// x`.
bool mentions_credential(std::string_view text) {
  for (size_t begin = 0; begin < text.size(); ++begin) {
    const size_t end = end_of_name(text, begin);
    if (end == begin) continue;
    const std::string_view name = text.substr(begin, end - begin);
    const size_t next = text.find_first_not_of("'\"] ", end);
    const bool has_value = next != kNowhere && (name.starts_with('-') || text[next] == '=' || text[next] == ':');
    if (has_shape_of_token(name) || (has_value && names_credential(name))) return true;
    begin = end;
  }
  return false;
}

}  // namespace

bool has_url_credentials(std::string_view text) {
  for (size_t at = text.find("://"); at != kNowhere; at = text.find("://", at + 1)) {
    const std::string_view address = text.substr(at + 3, text.find(' ', at) - (at + 3));
    const size_t next = address.find_first_of("@/");  // The @ of "hf://owner/name@revision" comes after a slash.
    const bool is_ssh_user = text.substr(0, at).ends_with("ssh");
    if (next != kNowhere && address[next] == '@' && !is_ssh_user) return true;
    if (const size_t query = address.find('?'); query != kNowhere && address.find('=', query) != kNowhere) return true;
  }
  return false;
}

size_t credential_start(std::string_view word, std::string_view previous, const Pairs& secrets) {
  const bool follows_option = previous.starts_with('-') && end_of_name(previous, 0) == previous.size();
  if (follows_option && !word.starts_with("--") && names_credential(previous)) return 0;

  constexpr size_t kShortestSecret = 8;  // A value such as "1" or "true" is in many words by chance.
  const auto is_repeated = [&](const auto& secret) {
    return secret.second.size() >= kShortestSecret && word.find(secret.second) != kNowhere;
  };
  if (!mentions_credential(word) && !has_url_credentials(word) && std::ranges::none_of(secrets, is_repeated))
    return kNowhere;
  // Only the value of NAME=VALUE is hidden. A base64 token that ends in `=` is not of that form.
  const size_t end = end_of_name(word, 0);
  const std::string_view name = word.substr(0, end);
  const bool is_named = word.substr(end).starts_with('=') && word.find_first_not_of('=', end) != kNowhere &&
                        credential_start(name, "", secrets) == kNowhere;
  return is_named ? end + 1 : 0;
}

}  // namespace graft::jobs
