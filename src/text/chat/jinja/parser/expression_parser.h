// A recursive-descent parser for Jinja's expressions.
#pragma once

#include <string_view>
#include <vector>

#include "text/chat/jinja/parser/lexer.h"
#include "text/chat/jinja/parser/syntax.h"

namespace graft::jinja {

// A cursor over the tokens, which also parses expressions. The statement parser uses it for both.
class ExpressionParser {
 public:
  // `line` is kept at the line of the last token read, for error messages.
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
  // Parses one expression, or several separated by commas. Unless `conditional`, an `if` ends the expression.
  Expression tuple(bool conditional = true);
  Expression variable();
  // Parses the target of an assignment or a loop: a variable, or a tuple of targets.
  Expression target();
  // Parses one filter, after its `|`.
  Expression filter(Expression input);
  Expression node(Expression::Type type, Value value = {}) const;

  // An unknown filter or test is a parse error, except inside an `if`, where Jinja reports it only if it is reached. So
  // the parser lists them, and each construct either forgives or refuses those that were found inside it.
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
