// An input is the body of a request for completions, of either route. No server runs.
#include "fuzz/target.h"
#include "server/api/api_error.h"
#include "server/api/reply_format.h"

namespace graft::fuzz {
namespace {

constexpr infer::Limits kServerLimits{.context = 512, .running = 4, .waiting = 4};

// What the engine takes on trust.
void check_request(const infer::Request& request, int64_t vocabulary) {
  const auto is_token = [&](int32_t id) { return id >= 0 && id < vocabulary; };
  require(!request.prompt.empty() && std::ranges::all_of(request.prompt, is_token), "a prompt is tokens");
  require(std::ranges::all_of(request.stop_tokens, is_token), "stops are tokens");
  for (const auto& [id, bias] : request.sampling.logit_bias) require(is_token(id), "biases are on tokens");
  require(request.max_tokens >= std::max<int64_t>(1, request.min_tokens), "a reply can have a length");
  require(std::ssize(request.prompt) + request.max_tokens <= kServerLimits.context, "a reply fits the context");
}

// The reply repeats the prompt.
void write_reply(const server::Query& query) {
  const server::ReplyFormat format(query);
  server::ChoiceDelta delta{.finish = infer::Finish::kLength};
  for (const int32_t id : query.requests[0].prompt) {
    delta.tokens.push_back({.chosen = {id}, .likeliest = {{id}}});
    delta.offsets.push_back(0);
    if (delta.tokens.size() == 3) break;
  }
  server::StopStrings stops(query.stop_strings, query.keeps_stop);
  for (const char* piece : {"a", "bé", "\n", "ab"}) delta.parts.content += stops.found() ? "" : stops.add(piece);
  std::string reply;
  format.write_whole({&delta, 1}, {}, [&](std::string_view bytes) { return !reply.append(bytes).empty(); });
  require(Json::accept(reply), "a reply is JSON");
  format.events({delta});
  format.last_events({});
}

constexpr std::string_view kRequestWords =
    R"(null true false [] {} "" -1 0.5 1e400 1e19 2147483648 18446744073709551615 \u0000 \ud800 "n":2, "top_k":1, )"
    R"("min_p":0.1, "min_tokens":9, "max_completion_tokens":3, "repetition_penalty":2, "ignore_eos":true, "echo":false, )"
    R"("return_token_ids":true, "return_tokens_as_token_ids":true, "add_special_tokens":false, "model":"ids", )"
    R"("include_stop_str_in_output":true, "weight":0, "from" "value" "function_call" "auto" "developer" "tool" <end>)";

}  // namespace

Target requests(const fs::path& scratch) {
  put_chat_files(scratch);
  const text::Tokenizer tokenizer = text::Tokenizer::load(scratch);
  const auto model_with = [&](std::optional<data::TextFormat> format) {
    const server::Text text(std::move(format), {257});
    return server::ServedModel{
        .name = "m", .vocabulary = tokenizer.size(), .text = std::make_shared<server::Text>(text)};
  };
  const auto find_model = [chat = model_with(data::TextFormat(tokenizer, text::read_template_files(scratch))),
                           plain = model_with(data::TextFormat(tokenizer, {})),
                           ids = model_with({})](const std::string& name) {
    return name == "ids" ? ids : name == "plain" ? plain : chat;
  };
  const auto run = [find_model](std::string_view bytes) {
    const bool is_chat = bytes.find("\"messages\"") != std::string_view::npos;
    try {
      server::Query query =
          read_query(is_chat ? server::Route::kChat : server::Route::kCompletions, bytes, find_model, kServerLimits);
      if (query.constraints.needs_grammar()) compile_constraints(query);
      require(!query.requests.empty() && query.requests.size() % query.n == 0, "each prompt has n choices");
      for (const infer::Request& request : query.requests) check_request(request, query.model.vocabulary);
      write_reply(query);
    } catch (const server::ApiError& error) {
      require(error.details().status == 400, "a bad body is the client's fault");
      throw InputError("{}", error.what());
    }
  };
  return {run,
          split(R"({"prompt":["a é",[1,2]],"n":2,"max_tokens":5,"stop":["ab","\n"],"logprobs":2,"seed":-1,"user":"u"}
@@
{"prompt":"é","echo":true,"max_tokens":0,"logprobs":1,"structured_outputs":{"choice":["a","b"]}}
@@
{"messages":[{"role":"user","content":"q"}],"reasoning_effort":"low","response_format":{"type":"json_object"}}
@@
{"model":"ids","prompt":[3.0],"stop_token_ids":[1],"logit_bias":{"7":-100},"temperature":0.5,"top_p":0,"best_of":1}
@@
{"model":"plain","messages":[{"role":"user","content":"q"}],"stream":true,"stream_options":{"include_usage":true}}
@@
{"messages":[{"role":"system","content":[{"type":"text","text":"s"}]},{"role":"assistant","tool_calls":[{"id":"1",
"function":{"name":"f","arguments":"{\"x\":[1]}"}}]},{"role":"tool","content":{"y":2}}],"tool_choice":"none",
"tools":[{"type":"function","function":{"name":"f"}}],"logprobs":true,"top_logprobs":1})"),
          split(kRequestWords, " ")};
}

}  // namespace graft::fuzz
