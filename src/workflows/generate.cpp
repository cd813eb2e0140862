#include "workflows/generate.h"

#include "base/spelling.h"
#include "infer/generator.h"
#include "text/detokenizer.h"

namespace graft::workflows {
namespace {

GenerateSpec checked(GenerateSpec spec) {
  if (spec.raw && !spec.model.text.system.empty())
    throw InputError("{} needs the chat template; leave out {}", spell("system"), spell("raw"));
  return spec;
}

}  // namespace

Options GenerateSpec::options() {
  Options all;
  model.declare(all);
  all.insert(all.end(),
             {{.name = "prompt",
               .target = &prompt,
               .help = "The prompt to answer (default: standard input, or a chat on a terminal)",
               .placeholder = "TEXT"},
              {.name = "raw", .target = &raw, .help = "Continue the prompt as it is, without the chat template"},
              {.name = "max-tokens",
               .target = &max_tokens,
               .help = "The most tokens in a reply",
               .placeholder = "N",
               .least = 1},
              {.name = "temperature",
               .target = &temperature,
               .help = "The sampling temperature; 0 always takes the likeliest token",
               .placeholder = "T"},
              {.name = "seed", .target = &seed, .help = "The seed for sampling", .placeholder = "N"}});
  compute.declare(all);
  return all;
}

Generator::Generator(GenerateSpec spec)
    : spec_(checked(std::move(spec))),
      backend_(spec_.compute.start(Work::kGeneration)),
      tuned_(spec_.model, *backend_),
      model_(tuned_.decoder, tuned_.adapter, *backend_, one_rank_) {}

Report Generator::reply(const text::Chat& chat, const std::function<void(const std::string&)>& on_text) {
  const text::Tokenizer& tokenizer = tuned_.text().tokenizer;
  infer::Request request{.max_tokens = spec_.max_tokens,
                         .stop_tokens = tuned_.stops,
                         .sampling = {.temperature = spec_.temperature, .seed = static_cast<uint64_t>(spec_.seed)}};
  if (spec_.raw) {
    const auto prompt = chat.messages.back()["content"].get<std::string>();
    request.prompt = tokenizer.encode(prompt, text::Tokenizer::Specials::kAutomatic).ids;
  } else {
    request.prompt = data::encode_prompt(tuned_.text(), chat);
  }
  text::Detokenizer detokenizer(tokenizer);
  std::string text;
  const auto append = [&](const std::string& piece) {
    text += piece;
    on_text(piece);
  };
  const infer::Reply generated =
      infer::generate(model_, {request}, [&](int32_t id) { append(detokenizer.add(id)); })[0];
  append(detokenizer.finish());
  const char* finish_reason = generated.stopped ? "stop" : "length";
  return {.json = {{"text", text}, {"tokens", generated.tokens}, {"finish_reason", finish_reason}}, .text = text};
}

}  // namespace graft::workflows
