#include "server/text.h"

namespace graft::server {

Text::Text(std::optional<data::TextFormat> its_format, std::vector<int32_t> its_stops)
    : format(std::move(its_format)), stops(std::move(its_stops)) {
  if (!format) return;
  const text::ReplyRules plain(format->tokenizer);
  const auto of_chat = [&](bool with_tools) {
    return format->chat_template ? text::ReplyRules(format->tokenizer, format->chat_template->reply_syntax(with_tools))
                                 : plain;
  };
  rules = {plain, of_chat(false), of_chat(true)};
}

}  // namespace graft::server
