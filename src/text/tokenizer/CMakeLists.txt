find_package(simdjson REQUIRED GLOBAL)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

graft_library(graft_tokenizer
  SOURCES added_tokens.cpp added_words.cpp bpe.cpp config.cpp convert.cpp decoder.cpp load.cpp merges.cpp node.cpp normalizer.cpp
          pattern.cpp post_processor.cpp pre_tokenizer.cpp regex_dialect.cpp save.cpp sentencepiece.cpp
          sentencepiece_model.cpp source.cpp tiktoken.cpp tokenizer.cpp unicode.cpp ../detokenizer.cpp ../own_files.cpp
  PUBLIC graft_base
  PRIVATE simdjson::simdjson PkgConfig::PCRE2 PkgConfig::UTF8PROC)
target_compile_definitions(graft_tokenizer PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
