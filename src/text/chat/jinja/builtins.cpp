// The global functions (range, dict, raise_exception and so on), and the handling of arguments for all builtins.
#include "text/chat/jinja/builtins.h"

#include <chrono>
#include <ctime>

#include "base/error.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"

namespace graft::jinja {
namespace {

Value range(const Value& /*self*/, Arguments& arguments) {
  const Items bounds = arguments.take_positional();
  if (bounds.empty() || bounds.size() > 3) throw InputError("range takes one to three arguments");
  const int64_t stop = bounds[bounds.size() > 1 ? 1 : 0].as_integer();
  const int64_t step = bounds.size() > 2 ? bounds[2].as_integer() : 1;
  if (step == 0) throw InputError("a range's step can't be zero");
  Items items;
  for (int64_t number = bounds.size() > 1 ? bounds[0].as_integer() : 0; step > 0 ? number < stop : number > stop;) {
    if (items.size() == kMaxRange) throw InputError("a range is longer than the limit of {} items", kMaxRange);
    items.push_back(Value::integer(number));
    if (__builtin_add_overflow(number, step, &number)) break;
  }
  return Value(std::move(items), Kind::kRange);
}

Value dict(const Value& /*self*/, Arguments& arguments) {
  Budget& budget = arguments.budget();
  const Value source = arguments.take("", Value(Entries()));
  source.require_defined();
  Entries entries;
  if (source.is(Kind::kDict)) {
    entries = source.entries();
  } else {
    for (const Value pairs = iterate(source, budget); const Value& item : pairs.items()) {
      const Value pair = iterate(item, budget);
      if (pair.items().size() != 2) throw InputError("a dict is made from pairs");
      set_entry(entries, pair.items()[0], pair.items()[1], budget);
    }
  }
  for (auto& [name, value] : arguments.take_named()) set_entry(entries, name, std::move(value), budget);
  return Value(std::move(entries));
}

Value raise_exception(const Value& /*self*/, Arguments& arguments) {
  throw InputError("the template refuses the chat: {:.1000}",
                   to_str(arguments.take("message"), arguments.budget()).view());
}

// Formats as Python's datetime.now() does: %z and %Z are empty, since it has no time zone, and %f is microseconds.
Value strftime_now(const Value& stopped_at, Arguments& arguments) {
  const Value format = arguments.take("format");
  const std::string_view given = format.as_text().view();
  const auto now = stopped_at.kind() == Kind::kUndefined
                       ? std::chrono::system_clock::now()
                       : std::chrono::system_clock::from_time_t(stopped_at.as_integer());
  // strftime returns 0 both for a failure and for an empty result. This prefix rules out the latter.
  std::string pattern = "_";
  for (size_t i = 0; i < given.size(); ++i) {
    const std::string_view code = given.substr(i, given[i] == '%' ? 2 : 1);
    i += code.size() - 1;
    if (code == "%f") {
      pattern += fmt::format("{:06}", now.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000);
    } else if (code != "%z" && code != "%Z") {
      pattern += code;
    }
  }
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::string out(1024, '\0');
  out.resize(std::strftime(out.data(), out.size(), pattern.c_str(), &local));
  if (out.empty()) throw InputError("the date is longer than 1 KiB");
  return Value(format.as_text().rewritten(out.substr(1)));
}

constexpr Builtin kGlobals[] = {
    {"dict", dict},   {"namespace", dict},        {"raise_exception", raise_exception},
    {"range", range}, {kClockName, strftime_now},
};

}  // namespace

std::optional<Value> Arguments::take_optional(std::string_view name) {
  std::optional<Value> value;
  if (has_positional()) return std::move(positional_[taken_++]);
  budget_.spend(named_.size());
  for (auto entry = named_.begin(); entry != named_.end(); ++entry) {
    if (entry->first.view() != name) continue;
    value = std::move(entry->second);
    named_.erase(entry);
    break;
  }
  return value;
}

Value Arguments::take(std::string_view name) {
  std::optional<Value> value = take_optional(name);
  if (!value) throw InputError("the argument '{}' is missing", name);
  return *std::move(value);
}

Items Arguments::take_positional() {
  Items rest(positional_.begin() + static_cast<ptrdiff_t>(taken_), positional_.end());
  taken_ = positional_.size();
  return rest;
}

void Arguments::finish(std::string_view callee) const {
  if (has_positional()) throw InputError("'{}' is given more arguments than are supported", callee);
  if (!named_.empty()) throw InputError("'{}' does not support the argument '{}'", callee, named_[0].first.view());
}

Value Builtin::call(const Value& self, Arguments& arguments) const {
  Budget& budget = arguments.budget();
  budget.spend(1);
  if (reads_all) self.charge(budget);
  Value result = function(self, arguments);
  arguments.finish(name);
  if (reads_all) result.charge(budget);
  return result;
}

const Builtin& require_filter(std::string_view name) {
  if (const Builtin* filter = find_filter(name)) return *filter;
  throw InputError("the filter '{:.80}' is not supported", name);
}

const Builtin& require_test(std::string_view name) {
  if (const Builtin* test = find_test(name)) return *test;
  throw InputError("the test '{:.80}' is not supported", name);
}

Value find_global(const Value& name) {
  const Builtin* global = find_builtin(kGlobals, name.view());
  return global != nullptr ? Value(Function{{}, global->name}) : Value::undefined(name);
}

Value call_global(std::string_view name, Arguments& arguments, const Value& self) {
  return find_builtin(kGlobals, name)->call(self, arguments);
}

Value clock_stopped_on(const std::string& date) {
  std::tm noon{};
  noon.tm_hour = 12;
  noon.tm_isdst = -1;
  if (strptime(date.c_str(), "%F", &noon) == nullptr) throw InputError("{:?} is not a date", date);
  return Value(Function{Value::integer(std::mktime(&noon)), kClockName});
}

}  // namespace graft::jinja
