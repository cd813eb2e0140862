graft_library(graft_grammar
  SOURCES automaton.cpp json_schema.cpp numbers.cpp regex_automaton.cpp shapes.cpp string_formats.cpp
  SOURCES call_rules.cpp grammar.cpp grammar_mask.cpp matcher.cpp reply_grammar.cpp reply_rules.cpp
          token_trie.cpp value_rules.cpp
  PUBLIC graft_chat
  PRIVATE PkgConfig::UTF8PROC)
