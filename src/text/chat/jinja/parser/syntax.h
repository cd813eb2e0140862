// The syntax tree of a parsed template.
#pragma once

#include <string_view>
#include <vector>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/value.h"

namespace graft::jinja {

struct Expression {
  // The comment on each type lists its operands.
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
  int height = 0;  // The depth of the tree below, which is bounded by kMaxNesting.
  Value value;     // The constant, or the name of the variable, attribute, filter or test.
  std::vector<Expression> operands;
  // The names of the trailing keyword arguments. None stands for a dict that `**` unpacks.
  Items keywords;
  Operator op = Operator::kAdd;
  std::vector<Comparison> comparisons;
  const Builtin* builtin = nullptr;  // Null for an unknown filter or test, which fails if it is reached.
};

using Block = std::vector<Statement>;

struct Statement {
  // The comment on each type lists its expressions, and after a semicolon its blocks.
  enum class Type : uint8_t {
    kPrint,        // value
    kIf,           // a condition for each block except `else`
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

// `line` is kept at the current line, so that the caller can say where an error is.
Block parse(std::string_view source, int& line);

}  // namespace graft::jinja
