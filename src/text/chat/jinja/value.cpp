#include "text/chat/jinja/value.h"

#include <array>
#include <bit>

#include "base/error.h"

namespace graft::jinja {

Value::Value(Text text) : kind_(Kind::kString), object_(std::make_shared<Text>(std::move(text))) {}

Value::Value(Items items, Kind kind) : kind_(kind) {
  check_item_count(items.size());
  for (const Value& item : items) contain(item);
  object_ = std::make_shared<Items>(std::move(items));
}

Value::Value(Entries entries) : kind_(Kind::kDict) {
  for (const auto& [key, value] : entries) {
    contain(key);
    contain(value);
  }
  object_ = std::make_shared<Entries>(std::move(entries));
}

Value::Value(Function function) : kind_(Kind::kFunction) {
  contain(function.self);
  object_ = std::make_shared<Function>(std::move(function));
}

Value::Value(Loop loop) : kind_(Kind::kLoop) {
  contain(loop.source);
  object_ = std::make_shared<Loop>(std::move(loop));
}

void Value::contain(const Value& part) {
  if (part.nesting_ >= kMaxNesting) DepthGuard::too_deep(kMaxNesting);
  if (part.nesting_ >= nesting_) nesting_ = part.nesting_ + 1;
}

Value Value::real(double number) { return {Kind::kFloat, std::bit_cast<int64_t>(number)}; }

Value Value::string(std::string_view bytes) { return Value(Text(std::string(bytes))); }

Value Value::markup(Text text) {
  Value value(std::move(text));
  value.bits_ = 1;
  return value;
}

Value Value::undefined(const Value& name) {
  Value value;
  if (name.is(Kind::kString)) value.object_ = name.object_;
  return value;
}

Value Value::name_space(Entries& entries) {
  Value value(Kind::kNamespace, 0);
  value.object_ = {std::shared_ptr<void>(), &entries};
  return value;
}

Value Value::macro(const Statement& definition, int64_t scope) {
  Value value(Kind::kMacro, scope);
  value.object_ = {std::shared_ptr<void>(), const_cast<Statement*>(&definition)};
  return value;
}

bool Value::is_same_object(const Value& other) const {
  return kind_ == other.kind_ && bits_ == other.bits_ && object_ == other.object_;
}

bool Value::truth() const {
  if (kind_ <= Kind::kInt) return bits_ != 0;
  if (is(Kind::kFloat)) return as_real() != 0;
  if (is(Kind::kString)) return !view().empty();
  if (is(Kind::kDict)) return !entries().empty();
  return !has_items() || is(Kind::kIterator) || !items().empty();
}

std::string_view Value::type_name() const {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"undefined", "none", "bool", "int", "float", "str", "list", "tuple", "range", "dict_keys", "dict_values",
       "dict_items", "generator", "dict", "namespace", "loop", "macro", "function"});
  return kNames[static_cast<size_t>(kind_)];
}

int64_t Value::as_integer() const {
  if (!is_integral()) refuse("an integer");
  return bits_;
}

double Value::as_real() const {
  if (!is_number()) refuse("a number");
  return is(Kind::kFloat) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const Text& Value::as_text() const {
  if (!is(Kind::kString)) refuse("a string");
  return object<Text>();
}

void Value::require_defined() const {
  if (!is(Kind::kUndefined)) return;
  if (object_) throw InputError("'{:.80}' is undefined", view());
  throw InputError("a value is undefined");
}

void Value::refuse(std::string_view expected) const {
  require_defined();
  throw InputError("expected {}, found {}", expected, type_name());
}

void Value::append(const Text& text, Budget& budget) {
  if (object_.use_count() > 1) {
    charge(budget);
    object_ = std::make_shared<Text>(object<Text>());
  }
  budget.spend_on_bytes(text.footprint());
  object<Text>().append(text);
}

void Value::charge(Budget& budget) const {
  if (is(Kind::kString)) budget.spend_on_bytes(object<Text>().footprint());
  if (has_items()) budget.spend_on_items(items().size());
  if (is(Kind::kDict)) budget.spend_on_items(entries().size());
}

const Value* Loop::item(size_t position) {
  const Items& items = source.items();
  if (!condition) return position < items.size() ? &items[position] : nullptr;
  while (accepted.size() <= position && tested < items.size()) {
    const size_t candidate = tested++;
    if (condition(items[candidate])) accepted.push_back(candidate);
  }
  return position < accepted.size() ? &items[accepted[position]] : nullptr;
}

size_t Loop::length() {
  item(source.items().size());
  return condition ? accepted.size() : source.items().size();
}

}  // namespace graft::jinja
