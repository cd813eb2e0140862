#pragma once

#include <string_view>
#include <vector>

#include "text/chat/jinja/parser/lexer.h"
#include "text/chat/jinja/parser/syntax.h"

namespace graft::jinja {

// Reads tokens, and the expressions among them, with Jinja's grammar.
class ExpressionParser {
 public:
  // `line` follows the tokens that are read.
  ExpressionParser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  // Whether the next token is this name or sign.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  void expect_tag_end();
  [[noreturn]] void unexpected(std::string_view wanted);

  Expression expression();
  // One expression, or several with commas. Without `conditional`, an `if` ends them.
  Expression tuple(bool conditional = true);
  Expression variable();
  // What can be assigned to: variables, perhaps with commas and brackets.
  Expression target();
  // One filter, without its bar.
  Expression filter(Expression input);
  Expression node(Expression::Type type, Value value = {}) const;

  // Jinja minds an unknown filter or test inside an `if` only when it is reached.
  size_t count_unknown() const { return unknown_.size(); }
  void forgive_unknown_since(size_t count) { unknown_.resize(count); }
  void refuse_unknown_since(size_t count);

 private:
  template <class... Operands>
  Expression combine(Expression::Type type, Operands... operands) const;
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int precedence);
  Expression unary();
  Expression filtered();
  Expression primary();
  Expression number();
  Expression collection(Expression::Type type, std::string_view closing);
  Expression postfix(Expression object);
  Expression subscript(Expression object);
  Expression test(Expression input);
  Expression builtin(Expression::Type type, Expression input);
  void add_arguments(Expression& call);
  const Token& name();

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
  int depth_ = 0;
  std::vector<Expression> unknown_;
};

}  // namespace graft::jinja
