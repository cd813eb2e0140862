#include "text/chat/reply_parser.h"

namespace graft::text {
namespace {

constexpr std::string_view kWhiteSpace = " \t\r\n";

}  // namespace

ReplyParser::ReplyParser(const ReplySyntax& syntax, std::string_view prompt, const Json& tools)
    : syntax_(&syntax), tools_(&tools) {
  if (!tools.is_null()) calls_ = syntax.calls;
  const ReasoningBlock block = syntax.block_after(prompt);
  if (syntax.reasoning_open.empty()) section_ = Section::kAfterReasoning;
  if (block == ReasoningBlock::kAbsent) return;
  const bool is_open = block == ReasoningBlock::kOpen,
             has_its_space = kWhiteSpace.find(prompt.back()) != std::string_view::npos;
  enter(is_open ? Section::kReasoning : Section::kAfterReasoning, 0,
        has_its_space ? "" : SpacedMarker(is_open ? syntax.reasoning_open : syntax.reasoning_close).after);
}

void ReplyParser::add(std::string_view text, ReplyParts& parts) {
  held_ += text;
  while (step(parts)) continue;
}

void ReplyParser::finish(ReplyParts& parts) {
  is_finished_ = true;
  add("", parts);
}

void ReplyParser::enter(Section section, size_t consumed, std::string_view space) {
  section_ = section;
  held_.erase(0, consumed);
  space_ = space;
}

void ReplyParser::release(size_t size, std::string& into) {
  into.append(held_, 0, size);
  held_.erase(0, size);
}

// At the end of the reply, a marker that is unfinished is only text.
Match ReplyParser::match_at(size_t at, std::string_view marker, size_t& end) const {
  Scanner scanner{held_, at};
  const Match match = scanner.match(marker);
  end = scanner.at;
  return match == Match::kSoFar && is_finished_ ? Match::kNo : match;
}

// Returns whether there may be more to do with the text that is held.
bool ReplyParser::step(ReplyParts& parts) {
  Scanner scanner{held_};
  scanner.skip_part_of(space_);
  space_.remove_prefix(scanner.at);
  held_.erase(0, scanner.at);
  if (held_.empty()) return false;
  space_ = {};
  if (section_ == Section::kReasoning) return read_reasoning(parts);
  if (section_ == Section::kContent) return read_content(parts);
  if (section_ != Section::kCalls) return start_section();
  if (is_finished_) read_calls(parts);
  return false;
}

bool ReplyParser::start_section() {
  std::vector<std::pair<std::string_view, Section>> openers;
  if (section_ == Section::kStart)
    openers = {{syntax_->reasoning_open, Section::kReasoning}, {syntax_->reasoning_close, Section::kAfterReasoning}};
  for (const std::string& open : syntax_->content_opens) {
    if (!SpacedMarker(open).core.empty()) openers.emplace_back(open, Section::kContent);
  }
  for (const CallSyntax& calls : calls_) openers.emplace_back(calls.opening, Section::kCalls);
  for (const auto& [marker, section] : openers) {
    size_t end = 0;
    const Match match = match_at(0, marker, end);
    if (match == Match::kNo) continue;
    // White space before the calls is content, unless it is only what the template puts there.
    const bool is_after_blank_content = section == Section::kCalls && calls_[0].after_content &&
                                        held_.find_first_not_of(kWhiteSpace) > SpacedMarker(marker).before.size();
    if (match == Match::kYes && is_after_blank_content) break;
    if (match == Match::kYes && section == Section::kCalls) section_ = section;
    if (match == Match::kYes && section != Section::kCalls) enter(section, end, SpacedMarker(marker).after);
    return match == Match::kYes;
  }
  const SpacedMarker usual(syntax_->content_opens[0]);
  enter(Section::kContent, 0, usual.core.empty() ? usual.before : "");
  return true;
}

bool ReplyParser::read_reasoning(ReplyParts& parts) {
  const SpacedMarker close(syntax_->reasoning_close);
  size_t at = held_.find(close.core[0]);
  for (size_t end = 0; at != std::string::npos; at = held_.find(close.core[0], at + 1)) {
    const Match match = match_at(at, close.core, end);
    if (match == Match::kSoFar) break;
    if (match == Match::kNo) continue;
    // Training writes an empty block in the markers' usual form, whatever white space the template has.
    const bool is_blank = !has_reasoning_ && held_.find_first_not_of(kWhiteSpace) == at;
    const std::string_view usual = is_blank && syntax_->known_markers ? syntax_->known_markers->separator : "";
    if (!is_blank) parts.reasoning += without_part_of(close.before, std::string_view(held_).substr(0, at));
    enter(Section::kAfterReasoning, end, usual.size() > close.after.size() ? usual : close.after);
    return true;
  }
  const std::string_view certain = std::string_view(held_).substr(0, at);
  has_reasoning_ |= certain.find_first_not_of(kWhiteSpace) != std::string_view::npos;
  if (has_reasoning_ || is_finished_)
    release(is_finished_ ? held_.size() : certain.find_last_not_of(close.before) + 1, parts.reasoning);
  return false;
}

bool ReplyParser::read_content(ReplyParts& parts) {
  const SpacedMarker close(syntax_->content_close);
  const bool calls_may_follow = !calls_.empty();
  // A template that writes no content before its calls is taken to open them as it does at the start.
  const std::string_view to_calls = !calls_may_follow         ? std::string_view()
                                    : calls_[0].after_content ? *calls_[0].after_content
                                                              : calls_[0].opening;
  const SpacedMarker opening(to_calls);
  const std::string spaces = std::string(close.before) + std::string(opening.before);
  size_t at = 0;
  for (size_t end = 0; at < held_.size(); ++at) {
    const auto match_of = [&](std::string_view core) {
      return core.starts_with(held_[at]) ? match_at(at, core, end) : Match::kNo;
    };
    const std::string_view before = std::string_view(held_).substr(0, at);
    // A bare JSON object is a call only if it is the whole reply.
    const Match of_calls = opening.core.starts_with('{') ? Match::kNo : match_of(opening.core);
    if (of_calls == Match::kYes) {
      release(without_part_of(opening.before, before).size(), parts.content);
      has_content_ = true;
      section_ = Section::kCalls;
      return true;
    }
    const Match of_close = of_calls == Match::kNo ? match_of(close.core) : of_calls;
    if (of_close == Match::kSoFar) break;
    if (of_close == Match::kNo) continue;
    parts.content += without_part_of(close.before, before);
    enter(Section::kAfterReasoning, end, close.after);
    return true;
  }
  const std::string_view certain = std::string_view(held_).substr(0, at);
  if (!is_finished_) {
    release(certain.find_last_not_of(spaces) + 1, parts.content);
    return false;
  }
  parts.content += without_part_of(close.core.empty() ? close.before : "", certain);
  held_.clear();
  return false;
}

void ReplyParser::read_calls(ReplyParts& parts) {
  for (const CallSyntax& syntax : calls_) {
    Scanner scanner{held_};
    if (!scanner.take(has_content_ ? syntax.after_content.value_or(syntax.opening) : syntax.opening)) continue;
    parts.calls = parse_calls(scanner, syntax, *tools_);
    if (parts.calls.empty()) continue;
    // Some templates put the content after the calls.
    scanner.skip_part_of(SpacedMarker(syntax.to_end).after);
    held_.erase(0, scanner.at);
    break;
  }
  release(held_.size(), parts.content);
}

}  // namespace graft::text
