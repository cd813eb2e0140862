#include "server/api/query.h"

#include <algorithm>
#include <charconv>
#include <random>
#include <utility>

#include "base/random.h"
#include "data/shapes/dialects.h"
#include "server/api/api_error.h"
#include "server/api/body.h"
#include "server/api/prompt_length.h"

namespace graft::server {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int64_t kMaxChoices = 128;
constexpr int64_t kMaxLogprobs = 20;
constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 256;
constexpr size_t kMaxStopTokens = 1024;
constexpr int64_t kDefaultCompletionTokens = 16;
constexpr int64_t kMaxLogprobBytes = 256 << 20;  // Log-probabilities are held in memory until the reply is sent.

// Parameters that the server doesn't implement. Each is accepted only with the value that asks for nothing.
constexpr std::string_view kNeutralValues = R"({
    "add_generation_prompt": true, "add_special_tokens": false, "bad_words": [], "best_of": 1,
    "continue_final_message": false, "echo": false, "function_call": "none",
    "functions": [], "length_penalty": 1, "modalities": ["text"], "priority": 0, "response_format": {"type": "text"},
    "spaces_between_special_tokens": true, "suffix": "", "tools": [], "use_beam_search": false})";

void accept_ignorable_parameters(Body& body) {
  for (const char* key : {"metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention", "request_id",
                          "safety_identifier", "service_tier", "store", "user"}) {
    body.find(key);
  }
  static const Json neutral_values = parse_json(kNeutralValues, "neutral values");
  for (const auto& [key, neutral] : neutral_values.items()) body.allow(key, neutral);
}

const data::TextFormat& format_for(const ServedModel& model, const char* param) {
  if (model.text->format) return *model.text->format;
  throw ApiError({.param = param}, "{} has no tokenizer, so {} can't hold text; send token ids to /v1/completions",
                 model.name, param);
}

Tokens read_tokens(const Json& list, Body& body, const std::string& key, const ServedModel& model) {
  const std::string expectation = fmt::format("a list of token ids from 0 to {}", model.vocabulary - 1);
  body.require(list.is_array(), key, expectation);
  Tokens tokens;
  for (const Json& item : list) {
    const auto id = whole_number(item, 0, model.vocabulary - 1);
    body.require(id.has_value(), key, expectation);
    tokens.push_back(static_cast<int32_t>(*id));
  }
  return tokens;
}

void check_choices(size_t choices, const infer::Limits& limits) {
  if (std::cmp_less_equal(choices, limits.running + limits.waiting)) return;
  throw ApiError({.param = "n"}, "{} choices are more than the {} that the server can hold; ask for fewer at a time",
                 choices, limits.running + limits.waiting);
}

void check_before_tokenising(std::string_view text, const data::TextFormat& format, const char* param,
                             int64_t context) {
  if (!is_far_too_long(text, format.tokenizer, context)) return;
  throw ApiError({400, param, "context_length_exceeded"},
                 "this model's maximum context length is {} tokens, but the prompt of {} bytes has more; shorten it",
                 context, text.size());
}

std::vector<Tokens> read_prompts(Body& body, const Query& query, const infer::Limits& limits) {
  using Specials = text::Tokenizer::Specials;
  const Json* prompt = body.find("prompt");
  body.require(prompt != nullptr && (prompt->is_string() || (prompt->is_array() && !prompt->empty())), "prompt",
               "text, a list of token ids, or a list of either");
  const Specials specials = body.flag("add_special_tokens", true) ? Specials::kAutomatic : Specials::kNone;
  const auto read = [&](const Json& one) {
    if (!one.is_string()) return read_tokens(one, body, "prompt", query.model);
    const data::TextFormat& format = format_for(query.model, "prompt");
    check_before_tokenising(one.get_ref<const std::string&>(), format, "prompt", limits.context);
    return format.tokenizer.encode(one.get_ref<const std::string&>(), specials).ids;
  };
  const bool is_one = prompt->is_string() || prompt->front().is_number();
  check_choices(query.n * (is_one ? 1 : prompt->size()), limits);
  if (is_one) return {read(*prompt)};
  std::vector<Tokens> prompts;
  for (const Json& one : *prompt) prompts.push_back(read(one));
  return prompts;
}

// Chats are rendered by the same code as training data, so that an adapter is prompted exactly as it was trained.
Tokens read_chat(Body& body, const ServedModel& model, int64_t context) {
  const Json* messages = body.find("messages");
  body.require(messages != nullptr && messages->is_array() && !messages->empty(), "messages", "a list of messages");
  const Json* tools = body.find("tools");
  const bool has_tools = tools != nullptr && !tools->empty();
  const Json* choice = body.find("tool_choice");
  body.require(choice == nullptr ? !has_tools : *choice == "none" || (*choice == "auto" && !has_tools), "tool_choice",
               "\"none\": the model is shown the tools, but its reply stays text, with no tool_calls");
  const Json* arguments = body.find("chat_template_kwargs");
  body.require(arguments == nullptr || arguments->is_object(), "chat_template_kwargs", "an object");
  const data::TextFormat& format = format_for(model, "messages");
  try {
    data::Conversation conversation;
    conversation.add_turns({"messages", *messages});
    if (arguments != nullptr) conversation.add_arguments({"chat_template_kwargs", *arguments});
    if (has_tools) conversation.set_tools({"tools", *tools});
    return data::encode_prompt(format, conversation.chat, [&](std::string_view rendered) {
      check_before_tokenising(rendered, format, "messages", context);
    });
  } catch (const InputError& error) {
    throw ApiError({.param = "messages"}, "{}", error.what());
  }
}

std::map<int32_t, float> read_logit_bias(Body& body, int64_t vocabulary) {
  const Json* given = body.find("logit_bias");
  if (given == nullptr) return {};
  const std::string expectation =
      fmt::format("an object from token ids, 0 to {}, to numbers from -100 to 100", vocabulary - 1);
  body.require(given->is_object(), "logit_bias", expectation);
  std::map<int32_t, float> biases;
  for (const auto& [key, bias] : given->get_ref<const Json::object_t&>()) {
    int32_t id = -1;
    const bool is_id = std::from_chars(key.data(), key.data() + key.size(), id).ptr == key.data() + key.size();
    body.require(is_id && id >= 0 && id < vocabulary && bias.is_number() && std::abs(bias.get<double>()) <= 100,
                 "logit_bias", expectation);
    biases[id] = bias.get<float>();
  }
  return biases;
}

uint64_t read_seed(Body& body) {
  if (const Json* seed = body.find("seed"); seed != nullptr && seed->is_number_unsigned()) return seed->get<uint64_t>();
  // A seed of -1 means no seed, as in vLLM and llama.cpp.
  if (const auto seed = body.integer("seed", INT64_MIN, INT64_MAX); seed && *seed != -1) return *seed;
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

infer::Sampling read_sampling(Body& body, const ServedModel& model) {
  const infer::Sampling& usual = model.text->defaults.sampling;
  infer::Sampling sampling{
      .temperature = body.number("temperature", 0, 100).value_or(usual.temperature),
      .top_k = std::max<int64_t>(0, body.integer("top_k", -1, INT32_MAX).value_or(usual.top_k)),
      .top_p = body.number("top_p", 0, 1).value_or(usual.top_p),
      .min_p = body.number("min_p", 0, 1).value_or(usual.min_p),
      .repetition_penalty = body.number("repetition_penalty", 0.01, 100).value_or(usual.repetition_penalty),
      .presence_penalty = body.number("presence_penalty", -2, 2).value_or(0),
      .frequency_penalty = body.number("frequency_penalty", -2, 2).value_or(0),
      .logit_bias = read_logit_bias(body, model.vocabulary),
      .seed = read_seed(body)};
  // Both of these mean greedy decoding, and dividing by so small a temperature could overflow.
  if (sampling.temperature < 1e-5 || sampling.top_p == 0) {
    sampling.temperature = 0;
    sampling.top_p = 1;
  }
  return sampling;
}

std::optional<int64_t> read_logprobs(Body& body, Route route) {
  if (route == Route::kCompletions) {
    return body.allow("logprobs", false) ? std::nullopt : body.integer("logprobs", 0, kMaxLogprobs);
  }
  const int64_t top_count = body.integer("top_logprobs", 0, kMaxLogprobs).value_or(0);
  const bool wanted = body.flag("logprobs", false);
  body.require(wanted || top_count == 0, "logprobs", "true for top_logprobs");
  return wanted ? std::optional(top_count) : std::nullopt;
}

void read_stops(Body& body, Query& query) {
  if (const Json* stops = body.find("stop")) {
    static const std::string expectation =
        fmt::format("a text of up to {} bytes, or a list of up to {} of them", kMaxStopBytes, kMaxStopStrings);
    body.require(!stops->is_object() && stops->size() <= kMaxStopStrings, "stop", expectation);
    for (const Json& stop : *stops) {  // A single string iterates as a list of one.
      body.require(stop.is_string() && stop.get_ref<const std::string&>().size() <= kMaxStopBytes, "stop", expectation);
      if (!stop.get_ref<const std::string&>().empty()) query.stop_strings.push_back(stop);
    }
    if (!query.stop_strings.empty()) format_for(query.model, "stop");
  }
  if (const Json* ids = body.find("stop_token_ids")) {
    query.stop_token_ids = read_tokens(*ids, body, "stop_token_ids", query.model);
    body.require(ids->size() <= kMaxStopTokens, "stop_token_ids", fmt::format("at most {} ids", kMaxStopTokens));
  }
  query.keeps_stop = body.flag("include_stop_str_in_output", false);
}

void read_reply_form(Body& body, Query& query) {
  query.stream = body.flag("stream", false);
  if (const Json* options = body.find("stream_options")) {
    const Json usage = options->is_object() ? options->value("include_usage", Json()) : Json("no object");
    body.require(usage.is_null() || usage.is_boolean(), "stream_options", R"(like {"include_usage": true})");
    query.streams_usage = query.stream && usage == true;
  }
  const bool has_text = query.model.text->format.has_value();
  query.skips_special_tokens = body.flag("skip_special_tokens", true);
  query.returns_token_ids = body.flag("return_token_ids", false) || !has_text;
  query.names_tokens_by_id = body.flag("return_tokens_as_token_ids", false) || !has_text;
}

// Returns the most tokens that the reply to `prompt` may have. `wanted` is the client's max_tokens, and `least` its
// min_tokens.
int64_t reply_length(const Tokens& prompt, const Query& query, std::optional<int64_t> wanted, int64_t least,
                     int64_t context) {
  const std::string param = query.route == Route::kChat ? "messages" : "prompt";
  if (prompt.empty()) throw ApiError({.param = param}, "the prompt has no tokens");
  const int64_t room = context - std::ssize(prompt);
  if (const int64_t needed = wanted.value_or(std::max<int64_t>(least, 1)); needed > room) {
    throw ApiError({400, param, "context_length_exceeded"},
                   "this model's maximum context length is {} tokens, but the prompt has {} and the reply needs {}; "
                   "shorten the prompt or lower max_tokens",
                   context, prompt.size(), needed);
  }
  const int64_t route_default = query.route == Route::kChat ? room : kDefaultCompletionTokens;
  const int64_t model_default = query.model.text->defaults.max_tokens.value_or(room);
  return wanted.value_or(std::clamp(std::min(route_default, model_default), least, room));
}

// Finished choices are held in memory until the last one ends, so the KV cache's size doesn't bound their memory.
void check_logprob_memory(const Query& query) {
  const std::optional<int64_t> top_count = query.requests.at(0).logprobs;
  if (!top_count) return;
  constexpr int64_t kBookkeepingBytes = 24;  // A token's offset in the text, and the allocator's header.
  const int64_t token_bytes = sizeof(infer::Token) + *top_count * sizeof(infer::Scored) + kBookkeepingBytes;
  int64_t tokens = 0;
  for (const infer::Request& request : query.requests) tokens += request.max_tokens;
  if (tokens <= kMaxLogprobBytes / token_bytes) return;
  throw ApiError({.param = "max_tokens"},
                 "the choices may have {} tokens in all, but the server holds these logprobs for at most {}; lower "
                 "max_tokens or n",
                 tokens, kMaxLogprobBytes / token_bytes);
}

}  // namespace

Query read_query(Route route, std::string_view text, const FindModel& find_model, const infer::Limits& limits) {
  Body body(text);
  Query query{.route = route, .model = find_model(body.find("model") != nullptr ? body.text("model") : "")};
  query.n = body.integer("n", 1, kMaxChoices).value_or(1);
  check_choices(query.n, limits);
  read_stops(body, query);
  read_reply_form(body, query);

  std::optional<int64_t> max_tokens = body.integer("max_tokens", 1, INT32_MAX);
  if (const auto newer = body.integer("max_completion_tokens", 1, INT32_MAX)) max_tokens = newer;
  infer::Request request{.min_tokens = body.integer("min_tokens", 0, max_tokens.value_or(INT32_MAX)).value_or(0),
                         .stop_tokens = query.stop_token_ids,
                         .sampling = read_sampling(body, query.model),
                         .logprobs = read_logprobs(body, route),
                         .adapter = query.model.adapter};
  if (!body.flag("ignore_eos", false)) {
    // A config may name a stop token that is outside the model's vocabulary.
    std::ranges::copy_if(query.model.text->stops, std::back_inserter(request.stop_tokens),
                         [&](int32_t id) { return id >= 0 && id < query.model.vocabulary; });
  }
  std::vector<Tokens> prompts = route == Route::kChat
                                    ? std::vector<Tokens>{read_chat(body, query.model, limits.context)}
                                    : read_prompts(body, query, limits);
  accept_ignorable_parameters(body);
  body.refuse_the_rest();

  const uint64_t seed = request.sampling.seed;
  for (Tokens& prompt : prompts) {
    request.max_tokens = reply_length(prompt, query, max_tokens, request.min_tokens, limits.context);
    request.prompt = std::move(prompt);
    for (size_t choice = 0; choice < query.n; ++choice) {
      request.sampling.seed = derive(seed, choice);
      query.requests.push_back(request);
    }
  }
  check_logprob_memory(query);
  return query;
}

}  // namespace graft::server
