// The usual forms of JSON Schema's string formats. Leap seconds, quoted mailboxes and the like are left out.
#include "text/grammar/regex_automaton.h"

namespace graft::text {
namespace {

std::string date_pattern() {
  const std::string year = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
  const std::string multiple_of_four = "(?:0[48]|[2468][048]|[13579][26])";
  const std::string leap_year = fmt::format("(?:[0-9]{{2}}{0}|{0}00)", multiple_of_four);
  const std::string day =
      "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
  return fmt::format("(?:{}-{}|{}-02-29)", year, day, leap_year);
}

std::string time_pattern() {
  return fmt::format(R"({0}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[-+]{0}))", "(?:[01][0-9]|2[0-3]):[0-5][0-9]");
}

std::string ipv4_pattern() {
  return fmt::format(R"({0}(?:\.{0}){{3}})", "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])");
}

// Eight groups, or at most seven around a "::". An IPv4 address may stand for the last two.
std::string ipv6_pattern() {
  constexpr std::string_view kGroup = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int least, int most) {
    if (most == 0) return std::string();
    return fmt::format("(?:{0}(?::{0}){{{1},{2}}}){3}", kGroup, std::max(least - 1, 0), most - 1,
                       least == 0 ? "?" : "");
  };
  std::string plain = groups(8, 8), before_ipv4 = groups(6, 6) + ":";
  for (int before = 0; before < 8; ++before) {
    plain += fmt::format("|{}::{}", groups(before, before), groups(0, 7 - before));
    if (before < 6) before_ipv4 += fmt::format("|{}::(?:{}:){{0,{}}}", groups(before, before), kGroup, 5 - before);
  }
  return fmt::format("{}|(?:{}){}", plain, before_ipv4, ipv4_pattern());
}

}  // namespace

std::string format_pattern(std::string_view format) {
  const std::string label = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
  if (format == "date") return date_pattern();
  if (format == "time") return time_pattern();
  if (format == "date-time") return date_pattern() + "T" + time_pattern();
  if (format == "duration") {
    return fmt::format("P(?:(?:{0}Y(?:{0}M(?:{0}D)?)?|{0}M(?:{0}D)?|{0}D){1}?|{1}|{0}W)", "[0-9]+",
                       "(?:T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S))");
  }
  if (format == "uuid") return "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";
  if (format == "ipv4") return ipv4_pattern();
  if (format == "ipv6") return ipv6_pattern();
  if (format == "hostname") return fmt::format(R"({0}(?:\.{0})*)", label);
  if (format == "email") return fmt::format(R"({0}(?:\.{0})*@{1}(?:\.{1})+)", "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+", label);
  if (format == "uri") {
    return fmt::format(
        R"([a-zA-Z][a-zA-Z0-9+.-]*:(?://[a-zA-Z0-9._~-]+(?::[0-9]{{1,4}})?(?:/{0}*)*|{0}+(?:/{0}*)*)(?:\?(?:{0}|[/?])*)?(?:#(?:{0}|[/?])*)?)",
        "(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})");
  }
  return "";
}

}  // namespace graft::text
