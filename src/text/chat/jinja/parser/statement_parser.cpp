// Parses a template's text and {% tags %} into statements.
#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "text/chat/jinja/parser/expression_parser.h"

namespace graft::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

class StatementParser {
 public:
  StatementParser(std::string_view source, int& line) : in_(tokenize(source, line), line) {}

  Block run() {
    Block block = statements({});
    in_.refuse_unknown_since(0);
    return block;
  }

 private:
  // Parses statements up to a tag that starts with one of `ends`, and stops before that word.
  Block statements(Words ends) {
    const DepthGuard guard(depth_, kMaxNesting);
    Block block;
    while (true) {
      const Token& token = in_.next();
      if (token.type == Token::Type::kEnd) {
        if (ends.size() == 0) return block;
        throw InputError("'{}' is missing", *std::prev(ends.end()));
      }
      Statement statement{Statement::Type::kPrint, token.line};
      if (token.type == Token::Type::kText) {
        statement.expressions.push_back(in_.node(Expression::Type::kConstant, Value::string(token.text)));
      } else if (token.type == Token::Type::kPrintBegin) {
        statement.expressions.push_back(in_.tuple());
        in_.expect_tag_end();
      } else if (std::ranges::any_of(ends, [&](std::string_view end) { return in_.at(end); })) {
        return block;
      } else {
        read_tag(statement);
        in_.expect_tag_end();
      }
      block.push_back(std::move(statement));
    }
  }

  // Parses the end of the current tag and the block after it. Consumes and returns the word that ends the block.
  std::string_view add_block(Statement& statement, Words ends) {
    in_.accept(":");
    in_.expect_tag_end();
    statement.blocks.push_back(statements(ends));
    return in_.next().text;
  }

  // Like add_block, for a block that has a scope of its own.
  std::string_view add_scope(Statement& statement, Words ends, bool is_loop = false) {
    const size_t unknown = in_.count_unknown();
    const bool was_in_loop = std::exchange(in_loop_, is_loop);
    const std::string_view end = add_block(statement, ends);
    in_loop_ = was_in_loop;
    in_.refuse_unknown_since(unknown);
    return end;
  }

  void read_tag(Statement& statement) {
    if (in_.peek().type != Token::Type::kName) in_.unexpected("a tag's name");
    const std::string& word = in_.next().text;
    if (word == "if") return read_if(statement);
    if (word == "for") return read_for(statement);
    if (word == "set") return read_set(statement);
    if (word == "macro") return read_macro(statement);
    if (word == "filter") {
      statement.type = Statement::Type::kFilterBlock;
      statement.expressions.push_back(filters(in_.filter(in_.node(Expression::Type::kCaptured))));
      add_scope(statement, {"endfilter"});
    } else if (word == "generation") {
      statement.type = Statement::Type::kGeneration;
      add_scope(statement, {"endgeneration"});
    } else if (word == "break" || word == "continue") {
      if (!in_loop_) throw InputError("'{}' is not directly in a loop", word);
      statement.type = word == "break" ? Statement::Type::kBreak : Statement::Type::kContinue;
    } else if (word.starts_with("end") || word == "else" || word == "elif") {
      throw InputError("'{:.40}' does not belong to the open block", word);
    } else {
      throw InputError("the tag '{:.40}' is not supported", word);
    }
  }

  void read_if(Statement& statement) {
    statement.type = Statement::Type::kIf;
    const size_t unknown = in_.count_unknown();
    std::string_view end = "elif";
    while (end == "elif") {
      statement.expressions.push_back(in_.tuple(false));
      end = add_block(statement, {"elif", "else", "endif"});
    }
    if (end == "else") add_block(statement, {"endif"});
    in_.forgive_unknown_since(unknown);
  }

  void read_for(Statement& statement) {
    statement.type = Statement::Type::kFor;
    statement.expressions.push_back(in_.target());
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    if (in_.accept("recursive")) throw InputError("recursive loops are not supported");
    if (add_scope(statement, {"else", "endfor"}, true) == "else") add_scope(statement, {"endfor"}, in_loop_);
  }

  void read_set(Statement& statement) {
    Expression target = in_.target();
    if (target.type == Expression::Type::kVariable && in_.accept(".")) {
      Expression attribute = in_.node(Expression::Type::kAttribute, in_.variable().value);
      attribute.operands.push_back(std::move(target));
      target = std::move(attribute);
    }
    statement.expressions.push_back(std::move(target));
    statement.type = in_.accept("=") ? Statement::Type::kSet : Statement::Type::kSetBlock;
    if (statement.type == Statement::Type::kSet) {
      statement.expressions.push_back(in_.tuple());
    } else {
      statement.expressions.push_back(filters(in_.node(Expression::Type::kCaptured)));
      add_scope(statement, {"endset"});
    }
  }

  void read_macro(Statement& statement) {
    statement.type = Statement::Type::kMacro;
    statement.expressions.push_back(in_.variable());
    in_.expect("(");
    while (!in_.accept(")")) {
      const Expression parameter = in_.variable();
      statement.expressions.push_back(parameter);
      statement.expressions.push_back(in_.accept("=")
                                          ? in_.expression()
                                          : in_.node(Expression::Type::kConstant, Value::undefined(parameter.value)));
      if (!in_.at(")")) in_.expect(",");
    }
    add_scope(statement, {"endmacro"});
  }

  Expression filters(Expression input) {
    while (in_.accept("|")) input = in_.filter(std::move(input));
    return input;
  }

  ExpressionParser in_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source, int& line) { return StatementParser(source, line).run(); }

}  // namespace graft::jinja
