#include "export/gguf/ollama_template.h"

#include "base/error.h"

namespace graft::exporting::gguf {
namespace {

constexpr std::string_view kSystemMark = "SYSTEM_MARK";

std::string replace_each(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

// The text around the turns of a prompt. Any of it may hold kSystemMark, since Mistral moves the system prompt to the
// last question.
struct Frame {
  std::string before_only, before_first, before_later, before_last;  // These four come before a question.
  std::string before_answer, after_last;

  // The turns alternate, and both start and end with a question.
  std::string around(const std::vector<std::string>& turns, std::string_view system) const {
    std::string text;
    for (size_t i = 0; i < turns.size(); ++i) {
      const bool is_last = i + 1 == turns.size();
      const std::string& question = i == 0    ? (is_last ? before_only : before_first)
                                    : is_last ? before_last
                                              : before_later;
      text += replace_each(i % 2 == 0 ? question : before_answer, kSystemMark, system) + turns[i];
    }
    return text + replace_each(after_last, kSystemMark, system);
  }
};

std::string prompt_of(const text::ChatTemplate& chat_template, const std::vector<std::string>& turns,
                      std::string_view system) {
  text::Chat chat;
  if (!system.empty()) chat.messages.push_back({{"role", "system"}, {"content", system}});
  for (size_t i = 0; i < turns.size(); ++i)
    chat.messages.push_back({{"role", i % 2 == 0 ? "user" : "assistant"}, {"content", turns[i]}});
  return chat_template.prompt(std::move(chat));
}

std::vector<std::string> sample_turns(size_t count, std::string_view text) {
  std::vector<std::string> turns;
  while (turns.size() < count) turns.push_back(fmt::format("TURN{}{}", turns.size(), text));
  return turns;
}

// Returns the text before each of `count` turns, and then the text after the last.
std::vector<std::string> gaps_between(const text::ChatTemplate& chat_template, size_t count, std::string_view system) {
  const std::vector<std::string> turns = sample_turns(count, "_MARK");
  std::string rest = prompt_of(chat_template, turns, system);
  std::vector<std::string> gaps;
  for (const std::string& turn : turns) {
    const size_t at = rest.find(turn);
    if (at == std::string::npos) throw InputError("the template drops a turn");
    gaps.push_back(rest.substr(0, at));
    rest.erase(0, at + turn.size());
  }
  gaps.push_back(rest);
  return gaps;
}

// Throws an InputError unless the frame gives the template's prompts for other chats too.
Frame learn_frame(const text::ChatTemplate& chat_template, bool has_system) {
  const std::string_view mark = has_system ? kSystemMark : "";
  const std::vector<std::string> gaps = gaps_between(chat_template, 5, mark);
  Frame frame{gaps_between(chat_template, 1, mark)[0], gaps[0], gaps[2], gaps[4], gaps[1], gaps[5]};
  const std::string text = ": \"A\" <b> & é\n\nc \\ 12", system = has_system ? "System" + text : "";
  for (const size_t count : {1, 3, 7, 9}) {
    const std::vector<std::string> turns = sample_turns(count, text);
    if (frame.around(turns, system) != prompt_of(chat_template, turns, system))
      throw InputError("the template is irregular");
  }
  return frame;
}

std::string go_text(std::string_view text) {
  const size_t mark = text.find(kSystemMark);
  const std::string_view first = text.substr(0, mark);
  const std::string literal = first.empty() ? "" : fmt::format("{{{{ {} }}}}", go_literal(first));
  return mark == std::string_view::npos ? literal
                                        : literal + "{{ $.System }}" + go_text(text.substr(mark + kSystemMark.size()));
}

std::string go_choice(std::string_view condition, const std::string& then, const std::string& otherwise) {
  if (then == otherwise) return then;
  return fmt::format("{{{{ if {} }}}}{}{{{{ else }}}}{}{{{{ end }}}}", condition, then, otherwise);
}

}  // namespace

std::string go_literal(std::string_view text) {
  std::string literal = "\"";
  for (const unsigned char letter : text) {
    const bool is_plain = letter >= ' ' && letter != '"' && letter != '\\' && letter != 0x7F;
    literal += is_plain         ? std::string(1, static_cast<char>(letter))
               : letter == '\n' ? "\\n"
                                : fmt::format("\\x{:02x}", letter);
  }
  return literal + '"';
}

std::optional<std::string> ollama_template(const text::ChatTemplate& chat_template, std::string_view added_bos) {
  std::array<Frame, 2> frames;  // Without a system prompt, and with one.
  try {
    frames = {learn_frame(chat_template, false), learn_frame(chat_template, true)};
  } catch (const InputError&) {
    return std::nullopt;
  }
  for (Frame& frame : frames) {
    for (std::string* start : {&frame.before_only, &frame.before_first}) {
      if (!start->starts_with(added_bos)) return std::nullopt;
      start->erase(0, added_bos.size());
    }
  }
  const auto piece = [&](std::string Frame::* member) {
    return go_choice("$.System", go_text(frames[1].*member), go_text(frames[0].*member));
  };
  const std::string before_question =
      go_choice("$first", go_choice("$last", piece(&Frame::before_only), piece(&Frame::before_first)),
                go_choice("$last", piece(&Frame::before_last), piece(&Frame::before_later)));
  return fmt::format(
      "{{{{ $first := true }}}}\n"
      "{{{{- range $i, $_ := .Messages }}}}\n"
      "{{{{- $last := eq (len (slice $.Messages $i)) 1 }}}}\n"
      "{{{{- if eq .Role \"assistant\" }}}}{}{{{{ .Content }}}}\n"
      "{{{{- else if ne .Role \"system\" }}}}{}{{{{ .Content }}}}{{{{ $first = false }}}}\n"
      "{{{{- if $last }}}}{}{{{{ end }}}}\n"
      "{{{{- end }}}}\n"
      "{{{{- end }}}}",
      piece(&Frame::before_answer), before_question, piece(&Frame::after_last));
}

}  // namespace graft::exporting::gguf
