graft_library(graft_grammar
  SOURCES automaton.cpp json_schema.cpp regex_automaton.cpp string_formats.cpp
  PUBLIC graft_tokenizer
  PRIVATE PkgConfig::UTF8PROC)
