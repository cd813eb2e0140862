#include "workflows/generate.h"

#include "base/spelling.h"
#include "data/names.h"
#include "infer/generator.h"
#include "text/detokenizer.h"

namespace graft::workflows {
namespace {

GenerateSpec checked(GenerateSpec spec) {
  spec.check();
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
  constraint.declare(all);
  data.declare(all, "Rows to answer, in any form that training reads; their answers may be missing");
  std::erase_if(all, [](const Option& option) {
    return data::is_one_of(option.name, {"completion-template", "train-on", "max-length", "skip-bad-rows"});
  });
  all.push_back({.name = "output",
                 .target = &output,
                 .help = "A .jsonl or .csv file for the rows, each with its `prediction` (default: standard output)",
                 .placeholder = "FILE"});
  compute.declare(all);
  return all;
}

void GenerateSpec::check() const {
  if (raw && !model.text.system.empty())
    throw InputError("{} needs the chat template; leave out {}", spell("system"), spell("raw"));
  if (!data.sources.empty() && !prompt.empty())
    throw InputError("{} and {} are alternatives; give one", spell("prompt"), spell("data"));
  for (const auto& [name, value] : {std::pair("output", output),
                                    {"columns", data.columns},
                                    {"prompt-template", data.prompt_template},
                                    {"ignore-columns", data.ignore_columns},
                                    {"encoding", data.encoding}}) {
    if (data.sources.empty() && !value.empty()) throw InputError("{} needs {}", spell(name), spell("data"));
  }
}

Generator::Generator(GenerateSpec spec)
    : spec_(checked(std::move(spec))),
      backend_(spec_.compute.start(Work::kGeneration)),
      tuned_(spec_.model, *backend_),
      masks_(spec_.constraint, tuned_.text(), spec_.raw),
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
  request.constraint = masks_.after(request.prompt);
  text::Detokenizer detokenizer(tokenizer);
  std::string text;
  const auto append = [&](const std::string& piece) {
    text += piece;
    on_text(piece);
  };
  const infer::Reply generated = infer::generate(model_, {request}, cache_budget(*backend_),
                                                 {.on_token = [&](int32_t id) { append(detokenizer.add(id)); }})[0];
  append(detokenizer.finish());
  const char* finish_reason = generated.stopped ? "stop" : "length";
  return {.json = {{"text", text}, {"tokens", generated.tokens}, {"finish_reason", finish_reason}}, .text = text};
}

}  // namespace graft::workflows
