find_package(sentencepiece REQUIRED GLOBAL)
find_package(simdjson REQUIRED GLOBAL)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

graft_library(graft_tokenizer
  SOURCES added_tokens.cpp bpe.cpp decoder.cpp merges.cpp node.cpp normalizer.cpp pattern.cpp post_processor.cpp
          pre_tokenizer.cpp regex_dialect.cpp tokenizer.cpp unicode.cpp ../detokenizer.cpp ../own_files.cpp
          files/added_words.cpp files/config.cpp files/convert.cpp files/load.cpp files/save.cpp files/sentencepiece.cpp
          files/source.cpp files/tiktoken.cpp
  SOURCES files/sentencepiece_model.cpp
  SOURCES ../regex.cpp
  PUBLIC graft_base
  PRIVATE graft_base64 sentencepiece simdjson::simdjson PkgConfig::PCRE2 PkgConfig::UTF8PROC)
target_compile_definitions(graft_tokenizer PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
