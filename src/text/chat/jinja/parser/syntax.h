// A parsed template.
#pragma once

#include <string_view>
#include <vector>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/value.h"

namespace graft::jinja {

struct Expression {
  enum class Type : uint8_t {
    kConstant,
    kVariable,
    kCaptured,  // The text of a set or filter block, as the input of its filters.
    kList,
    kTuple,
    kDict,       // key, value, key, value ...
    kAttribute,  // object
    kItem,       // object, key
    kSlice,      // object, start, stop, step
    kCall,       // callee, arguments ...
    kFilter,     // input, arguments ...
    kTest,       // input, arguments ...
    kNot,
    kNegative,
    kPositive,
    kArithmetic,
    kComparison,  // a < b <= c has three operands.
    kAnd,
    kOr,
    kConditional,  // value, condition, otherwise
  };

  Type type = Type::kConstant;
  int line = 0;
  int height = 0;
  Value value;  // The constant, or the name of the variable, attribute, filter or test.
  std::vector<Expression> operands;
  Items keywords;  // The names of the last arguments; none for a dict that `**` unpacks.
  Operator op = Operator::kAdd;
  std::vector<Comparison> comparisons;
  const Builtin* builtin = nullptr;  // Null for an unknown one, which fails if it is reached.
};

using Block = std::vector<Statement>;

struct Statement {
  enum class Type : uint8_t {
    kPrint,        // value
    kIf,           // a condition for each block, but for that of `else`
    kFor,          // target, items, and perhaps a condition; the body, and perhaps `else`
    kSet,          // target, value
    kSetBlock,     // target, filters; the body
    kFilterBlock,  // filters; the body
    kMacro,        // name, and then each parameter's name and default; the body
    kGeneration,   // the body
    kBreak,
    kContinue,
  };

  Type type;
  int line;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

// `line` follows the work, so that the caller can place an error.
Block parse(std::string_view source, int& line);

}  // namespace graft::jinja
