find_package(PkgConfig REQUIRED)
find_package(simdjson REQUIRED GLOBAL)
find_package(Parquet REQUIRED GLOBAL)
set(Iconv_IS_BUILT_IN OFF) # GNU libiconv holds its own tables; those of the C library are files that an image may lack.
find_package(Iconv REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)
pkg_check_modules(EXPAT REQUIRED IMPORTED_TARGET GLOBAL expat)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET GLOBAL libzip)

graft_library(graft_data
  SOURCES arrow_rows.cpp file_bytes.cpp json_rows.cpp json_text.cpp
  SOURCES columns.cpp content_parts.cpp dialects.cpp encode.cpp exchange_tokens.cpp ignored_columns.cpp metadata.cpp
          record.cpp sequences.cpp tool_dialects.cpp unread_columns.cpp
  SOURCES cell_format.cpp cell_text.cpp csv.cpp csv_rows.cpp date_format.cpp digit_format.cpp format_code.cpp rows.cpp
          sources.cpp table.cpp text_file.cpp totals.cpp workbook.cpp xlsx_rows.cpp zipped_xml.cpp
  SOURCES dataset.cpp load.cpp report.cpp row_encoder.cpp spool.cpp text_format.cpp token_cache.cpp token_file.cpp
  PUBLIC graft_base graft_tokenizer graft_chat
  PRIVATE graft_hub simdjson::simdjson Parquet::parquet_shared PkgConfig::EXPAT PkgConfig::LIBZIP Iconv::Iconv
          Threads::Threads)

graft_library(graft_corpus
  SOURCES corpus_encoding.cpp corpus_files.cpp corpus_order.cpp corpus_samples.cpp corpus_texts.cpp
  PUBLIC graft_data
  PRIVATE graft_hub Threads::Threads)
target_compile_options(graft_corpus PRIVATE -ffp-contract=off) # The last bit decides ties in a blend.
