// A pickle is a program for a stack machine. The opcodes have the names that Python's pickletools gives them.
#include "formats/pickle.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/error.h"

namespace graft::formats {
namespace {

class Unpickler {
 public:
  using Object = Pickle::Object;
  using Kind = Object::Kind;

  Unpickler(std::string_view& bytes, std::span<const std::string_view> allowed_globals, const std::string& place,
            std::deque<Object>& objects)
      : bytes_(bytes), allowed_globals_(allowed_globals), place_(place), objects_(objects) {}

  const Object* run() {
    // An opcode makes one object at most, so this bounds the memory. A tensor takes about 30 of them.
    constexpr int kMostOpcodes = 2'000'000;
    for (int count = 0; count < kMostOpcodes; ++count) {
      const auto opcode = number<uint8_t>();
      if (opcode == '.') return pop();  // STOP
      execute(opcode);
    }
    throw InputError("{}: its pickle is far larger than a model's; convert it to safetensors", place_);
  }

 private:
  static constexpr std::string_view kOrderedDict = "collections.OrderedDict";

  void execute(uint8_t opcode) {
    switch (opcode) {
      case 0x80:  // PROTO
        take(1);
        return;
      case 0x95:  // FRAME
        take(8);
        return;
      case '(':  // MARK
        return marks_.push_back(stack_.size());
      case 'N':  // NONE
        return push({});
      case 0x88:  // NEWTRUE
        return push({Kind::kInteger, 1});
      case 0x89:  // NEWFALSE
        return push({Kind::kInteger, 0});
      case 'K':  // BININT1
        return push({Kind::kInteger, number<uint8_t>()});
      case 'M':  // BININT2
        return push({Kind::kInteger, number<uint16_t>()});
      case 'J':  // BININT
        return push({Kind::kInteger, number<int32_t>()});
      case 0x8a:  // LONG1
        return push_long(take(number<uint8_t>()));
      case 'G':  // BINFLOAT
        take(8);
        return push({Kind::kOtherNumber});
      case 'X':  // BINUNICODE
        return push({.kind = Kind::kText, .text = take(number<uint32_t>())});
      case 0x8c:  // SHORT_BINUNICODE
      case 'U':   // SHORT_BINSTRING
        return push({.kind = Kind::kText, .text = take(number<uint8_t>())});
      case ')':  // EMPTY_TUPLE
      case ']':  // EMPTY_LIST
        return push({Kind::kSequence});
      case 0x85:  // TUPLE1
      case 0x86:  // TUPLE2
      case 0x87:  // TUPLE3
        return push({.kind = Kind::kSequence, .items = pop_last(opcode - 0x84)});
      case 't':  // TUPLE
        return push({.kind = Kind::kSequence, .items = pop_to_mark()});
      case '}':  // EMPTY_DICT
        return push({Kind::kDict});
      case 'a':  // APPEND
        return extend(Kind::kSequence, pop_last(1));
      case 'e':  // APPENDS
        return extend(Kind::kSequence, pop_to_mark());
      case 's':  // SETITEM
        return extend(Kind::kDict, pop_last(2));
      case 'u':  // SETITEMS
        return extend(Kind::kDict, pop_to_mark());
      case 'q':  // BINPUT
        return remember(number<uint8_t>());
      case 'r':  // LONG_BINPUT
        return remember(number<uint32_t>());
      case 0x94:  // MEMOIZE
        return remember(memo_.size());
      case 'h':  // BINGET
        return recall(number<uint8_t>());
      case 'j':  // LONG_BINGET
        return recall(number<uint32_t>());
      case 'c': {  // GLOBAL
        const std::string_view module = line();
        return push_global(module, line());
      }
      case 0x93: {  // STACK_GLOBAL
        const std::vector<const Object*> names = pop_last(2);
        require(names[0]->kind == Kind::kText && names[1]->kind == Kind::kText);
        return push_global(names[0]->text, names[1]->text);
      }
      case 'R':  // REDUCE
        return push_call(pop_last(2));
      case 'b':  // BUILD sets attributes. A state dict has one, `_metadata`, which holds its modules' versions.
        pop();
        return require(top()->kind == Kind::kDict);
      case 'Q':  // BINPERSID
        return push({.kind = Kind::kPersistentId, .items = pop_last(1)});
      default:
        throw InputError("{}: its pickle has the opcode {:#04x}, which weights don't need; it is damaged or unsafe",
                         place_, opcode);
    }
  }

  void require(bool holds) const {
    if (!holds) throw InputError("{}: its pickle is truncated or damaged; download or copy it again", place_);
  }

  std::string_view take(size_t count) {
    require(count <= bytes_.size());
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  template <class Integer>
  Integer number() {
    Integer value{};
    std::ranges::copy(take(sizeof value), reinterpret_cast<char*>(&value));
    return value;
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return text;
  }

  // What lies below the newest mark is out of reach until that mark is popped.
  size_t reachable() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  Object* top() const {
    require(reachable() > 0);
    return stack_.back();
  }

  std::vector<const Object*> pop_last(size_t count) {
    require(count <= reachable());
    std::vector<const Object*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  const Object* pop() { return pop_last(1)[0]; }

  std::vector<const Object*> pop_to_mark() {
    require(!marks_.empty());
    std::vector<const Object*> items = pop_last(reachable());
    marks_.pop_back();
    return items;
  }

  void push(Object object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }

  // The digits are a little-endian two's complement number of any length.
  void push_long(std::string_view digits) {
    if (digits.size() > sizeof(int64_t)) return push({Kind::kOtherNumber});
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    std::memcpy(&value, digits.data(), digits.size());
    push({Kind::kInteger, value});
  }

  void extend(Kind kind, const std::vector<const Object*>& items) {
    Object& target = *top();
    require(target.kind == kind && (kind != Kind::kDict || items.size() % 2 == 0));
    target.items.insert(target.items.end(), items.begin(), items.end());
  }

  void remember(size_t index) { memo_[index] = top(); }

  void recall(size_t index) {
    const auto found = memo_.find(index);
    require(found != memo_.end());
    stack_.push_back(found->second);
  }

  void push_global(std::string_view module, std::string_view name) {
    constexpr size_t kLongestShown = 100;
    const std::string whole = fmt::format("{}.{}", module.substr(0, kLongestShown), name.substr(0, kLongestShown));
    if (whole == kOrderedDict) return push({.kind = Kind::kGlobal, .text = kOrderedDict});
    const auto allowed = std::ranges::find(allowed_globals_, whole);
    if (allowed == allowed_globals_.end()) {
      throw InputError(
          "{}: its pickle refers to {:?}, which is not part of a plain dict of tensors. Graft runs no code from a "
          "file; "
          "if you trust this one, load it in Python and save it as safetensors",
          place_, whole);
    }
    push({.kind = Kind::kGlobal, .text = *allowed});
  }

  void push_call(std::vector<const Object*> function_and_arguments) {
    const Object& function = *function_and_arguments[0];
    const Object& arguments = *function_and_arguments[1];
    require(function.kind == Kind::kGlobal && arguments.kind == Kind::kSequence);
    if (function.text != kOrderedDict) return push({.kind = Kind::kCall, .items = std::move(function_and_arguments)});
    require(arguments.items.empty());
    push({Kind::kDict});
  }

  std::string_view& bytes_;
  std::span<const std::string_view> allowed_globals_;
  const std::string& place_;
  std::deque<Object>& objects_;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;  // The size of the stack when each mark was set.
  std::map<size_t, Object*> memo_;
};

}  // namespace

Pickle::Pickle(std::string_view& bytes, std::span<const std::string_view> allowed_globals, const std::string& place)
    : root_(Unpickler(bytes, allowed_globals, place, objects_).run()) {}

}  // namespace graft::formats
