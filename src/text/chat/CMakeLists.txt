graft_library(graft_jinja
  SOURCES jinja/arithmetic.cpp jinja/builtins.cpp jinja/comparison.cpp jinja/containers.cpp jinja/expressions.cpp
          jinja/filters.cpp jinja/limits.cpp jinja/list_filters.cpp jinja/methods.cpp jinja/predicates.cpp
          jinja/printing.cpp jinja/statements.cpp jinja/strings.cpp jinja/template.cpp jinja/text.cpp jinja/unicode.cpp
          jinja/value.cpp jinja/parser/expression_parser.cpp jinja/parser/lexer.cpp jinja/parser/statement_parser.cpp
  PUBLIC graft_base
  PRIVATE PkgConfig::UTF8PROC)

graft_library(graft_chat
  SOURCES answers.cpp chat_template.cpp chatml.cpp conversation.cpp coverage.cpp end_tokens.cpp message_style.cpp
          reasoning.cpp row_template.cpp sample_chats.cpp template_defaults.cpp template_files.cpp turn_format.cpp
          ../text_files.cpp
  SOURCES call_parser.cpp reply_parser.cpp reply_syntax.cpp scanner.cpp
  PUBLIC graft_tokenizer
  PRIVATE graft_jinja PkgConfig::UTF8PROC)
