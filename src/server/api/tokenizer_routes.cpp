#include "server/api/tokenizer_routes.h"

#include "text/detokenizer.h"

namespace graft::server {

Json tokenize(std::string_view request, const FindModel& find_model, const infer::Limits& limits) {
  constexpr int64_t kAnyLength = INT32_MAX;  // Clients tokenise a long text in order to cut it to the context.
  Body body(request);
  const ServedModel model = read_model(body, find_model);
  const text::Detokenizer detokenizer(format_for(model, "prompt").tokenizer);
  Tokens tokens;
  if (body.find("messages") != nullptr) {
    body.allow("add_generation_prompt", true);
    body.allow("add_special_tokens", false);
    body.allow("continue_final_message", false);
    tokens = encode_chat(read_chat(body, model), model, kAnyLength);
  } else {
    const Json* prompt = body.find("prompt");
    body.require(prompt != nullptr && prompt->is_string(), "prompt", "text, unless there are messages");
    tokens = read_prompt(*prompt, body, model, kAnyLength, /*echoes=*/false).tokens;
  }
  Json names;
  if (body.flag("return_token_strs", false)) {
    names = Json::array();
    for (const int32_t id : tokens) names.push_back(text::with_valid_utf8(detokenizer.bytes_of(id)));
  }
  body.refuse_the_rest();
  return {{"count", tokens.size()},
          {"max_model_len", limits.context},
          {"tokens", tokens},
          {"token_strs", std::move(names)}};
}

Json detokenize(std::string_view request, const FindModel& find_model) {
  Body body(request);
  const ServedModel model = read_model(body, find_model);
  const Json* given = body.find("tokens");
  const Tokens tokens = read_tokens(given != nullptr ? *given : Json(), body, "tokens", model);
  body.refuse_the_rest();
  return {{"prompt", text::with_valid_utf8(format_for(model, "tokens").tokenizer.decode(tokens))}};
}

Json tokenizer_info(const ServedModel& model, const infer::Limits& limits) {
  const data::TextFormat& format = format_for(model, "model");
  const text::SpecialTokens& special = format.tokenizer.special_tokens();
  Json info = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"model_max_length", limits.context}};
  for (const auto& [key, token] : {std::pair("bos_token", special.bos),
                                   {"eos_token", special.eos},
                                   {"pad_token", special.pad},
                                   {"unk_token", special.unk}})
    info[key] = token ? Json(*token) : Json();
  const auto source = format.chat_template ? format.chat_template->with_defaults("", {}).standard : std::nullopt;
  info["chat_template"] = source ? Json(source->text) : Json();
  return info;
}

}  // namespace graft::server
