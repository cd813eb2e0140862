#include "server/api/query.h"

#include <algorithm>
#include <charconv>
#include <random>
#include <utility>

#include "base/random.h"
#include "base/spelling.h"
#include "server/api/api_error.h"

namespace graft::server {
namespace {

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
    "functions": [], "length_penalty": 1, "modalities": ["text"], "priority": 0,
    "spaces_between_special_tokens": true, "suffix": "", "tools": [], "use_beam_search": false})";

void accept_ignorable_parameters(Body& body) {
  for (const char* key : {"metadata", "prompt_cache_key", "prompt_cache_retention", "request_id", "safety_identifier",
                          "service_tier", "store", "user"}) {
    body.find(key);
  }
  static const Json neutral_values = parse_json(kNeutralValues, "neutral values");
  for (const auto& [key, neutral] : neutral_values.items()) body.allow(key, neutral);
}

void check_choices(size_t choices, const infer::Limits& limits) {
  if (std::cmp_less_equal(choices, limits.running + limits.waiting)) return;
  throw ApiError({.param = "n"}, "{} choices are more than the {} that the server can hold; ask for fewer at a time",
                 choices, limits.running + limits.waiting);
}

std::vector<Prompt> read_prompts(Body& body, Query& query, const infer::Limits& limits) {
  const Json* given = body.find("prompt");
  body.require(given != nullptr && (given->is_string() || (given->is_array() && !given->empty())), "prompt",
               "text, a list of token ids, or a list of either");
  const bool is_one = given->is_string() || given->front().is_number();
  check_choices(query.n * (is_one ? 1 : given->size()), limits);
  const bool echoes = body.flag("echo", false);
  std::vector<Prompt> prompts;
  for (const Json& one : is_one ? std::span(given, 1) : given->get_ref<const Json::array_t&>())
    prompts.push_back(read_prompt(one, body, query.model, limits.context, echoes));
  if (echoes) query.echoes = prompts;
  query.constraints = read_constraints(body, {});
  if (query.model.text->rules) query.rules = &query.model.text->rules->completion;
  return prompts;
}

Prompt read_chat_prompt(Body& body, Query& query, int64_t context) {
  text::Chat chat = read_chat(body, query.model);
  query.constraints = read_constraints(body, chat.tools);
  query.includes_reasoning = body.flag("include_reasoning", true);
  if (!query.constraints.tools.tools.empty()) query.tools = chat.tools;
  const Text::Rules& rules = query.model.text->rules.value();
  query.rules = chat.tools.empty() ? &rules.chat : &rules.chat_with_tools;
  Prompt prompt{encode_chat(std::move(chat), query.model, context)};
  if (!query.tools.is_null() && query.rules->syntax().calls.empty()) {
    throw ApiError(
        {.param = "tools"},
        R"(the chat template of {} writes no tool calls that can be read back; give tool_choice "none", or tune with {})",
        query.model.name, spell("chat-template", "chatml"));
  }
  return prompt;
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
  for (const infer::Request& request : query.requests)
    tokens += request.max_tokens + (request.scores_prompt ? std::ssize(request.prompt) : 0);
  if (tokens <= kMaxLogprobBytes / token_bytes) return;
  throw ApiError({.param = "max_tokens"},
                 "the choices may have {} tokens in all, but the server holds these logprobs for at most {}; lower "
                 "max_tokens or n",
                 tokens, kMaxLogprobBytes / token_bytes);
}

}  // namespace

ServedModel read_model(Body& body, const FindModel& find_model) {
  return find_model(body.find("model") != nullptr ? body.text("model") : "");
}

Query read_query(Route route, std::string_view text, const FindModel& find_model, const infer::Limits& limits) {
  Body body(text);
  Query query{.route = route, .model = read_model(body, find_model)};
  query.n = body.integer("n", 1, kMaxChoices).value_or(1);
  check_choices(query.n, limits);
  read_stops(body, query);
  read_reply_form(body, query);

  std::optional<int64_t> max_tokens =
      body.integer("max_tokens", route == Route::kCompletions && body.allow("echo", true) ? 0 : 1, INT32_MAX);
  if (const auto newer = body.integer("max_completion_tokens", 1, INT32_MAX)) max_tokens = newer;
  query.drops_reply = max_tokens == 0;
  if (query.drops_reply) max_tokens = 1;  // The prompt's scores come with the first token.
  infer::Request request{.min_tokens = body.integer("min_tokens", 0, max_tokens.value_or(INT32_MAX)).value_or(0),
                         .stop_tokens = query.stop_token_ids,
                         .sampling = read_sampling(body, query.model),
                         .logprobs = read_logprobs(body, route),
                         .adapter = query.model.adapter};
  const bool ignores_eos = body.flag("ignore_eos", false);
  if (!ignores_eos) {
    // A config may name a stop token that is outside the model's vocabulary.
    std::ranges::copy_if(query.model.text->stops, std::back_inserter(request.stop_tokens),
                         [&](int32_t id) { return id >= 0 && id < query.model.vocabulary; });
  }
  std::vector<Prompt> prompts = route == Route::kChat ? std::vector{read_chat_prompt(body, query, limits.context)}
                                                      : read_prompts(body, query, limits);
  request.scores_prompt = !query.echoes.empty() && request.logprobs;
  if (query.constraints.needs_grammar()) {
    format_for(query.model, query.constraints.content_param.c_str());
    body.require(!ignores_eos, "ignore_eos", "false, since a constraint decides where the reply may end");
    body.require(request.min_tokens == 0, "min_tokens", "0, since a constraint decides where the reply may end");
  }
  accept_ignorable_parameters(body);
  body.refuse_the_rest();

  const uint64_t seed = request.sampling.seed;
  for (Prompt& prompt : prompts) {
    request.max_tokens = reply_length(prompt.tokens, query, max_tokens, request.min_tokens, limits.context);
    request.prompt = std::move(prompt.tokens);
    for (size_t choice = 0; choice < query.n; ++choice) {
      request.sampling.seed = derive(seed, choice);
      query.requests.push_back(request);
    }
  }
  check_logprob_memory(query);
  return query;
}

void compile_constraints(Query& query) {
  const Constraints& constraints = query.constraints;
  MakeTokenMask masks;
  try {
    const auto block = query.rules->syntax().block_after(query.rules->end_of(query.requests.at(0).prompt));
    masks = query.rules->masks(block, constraints.content, constraints.content_param, constraints.tools);
  } catch (const InputError& error) {
    const bool is_of_tools = std::string_view(error.what()).starts_with("tools");
    throw ApiError({.param = is_of_tools ? "tools" : constraints.content_param}, "{}", error.what());
  }
  for (infer::Request& request : query.requests) request.constraint = masks;
}

}  // namespace graft::server
