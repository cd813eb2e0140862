find_package(PkgConfig REQUIRED)
find_package(simdjson REQUIRED GLOBAL)
find_package(Parquet REQUIRED GLOBAL)
set(Iconv_IS_BUILT_IN OFF) # GNU libiconv holds its own tables; those of the C library are files that an image may lack.
find_package(Iconv REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)
find_package(yaml-cpp REQUIRED GLOBAL)
pkg_check_modules(EXPAT REQUIRED IMPORTED_TARGET GLOBAL expat)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET GLOBAL libzip)

graft_library(graft_data
  SOURCES readers/arrow_rows.cpp readers/file_bytes.cpp readers/json_rows.cpp readers/json_text.cpp
  SOURCES encode.cpp exchange_tokens.cpp sequences.cpp shapes/columns.cpp shapes/content_parts.cpp shapes/dialects.cpp
          shapes/ignored_columns.cpp shapes/metadata.cpp shapes/record.cpp shapes/tool_dialects.cpp
          shapes/unread_columns.cpp
  SOURCES objective_rows.cpp shapes/implicit_prompts.cpp shapes/preferences.cpp
  SOURCES readers/csv.cpp readers/csv_rows.cpp readers/rows.cpp readers/table.cpp readers/text_file.cpp
          readers/totals.cpp readers/xlsx/cell_format.cpp readers/xlsx/cell_text.cpp readers/xlsx/date_format.cpp
          readers/xlsx/digit_format.cpp readers/xlsx/format_code.cpp readers/xlsx/workbook.cpp
          readers/xlsx/xlsx_rows.cpp readers/xlsx/zipped_xml.cpp
  SOURCES sources/data_card.cpp sources/data_files.cpp sources/remote.cpp sources/sources.cpp sources/splits.cpp
  SOURCES dataset.cpp load.cpp prompts.cpp report.cpp row_encoder.cpp row_writer.cpp text_format.cpp
          cache/token_cache.cpp cache/token_file.cpp readers/spool.cpp
  PUBLIC graft_base graft_tokenizer graft_chat
  PRIVATE graft_hub simdjson::simdjson Parquet::parquet_shared PkgConfig::EXPAT PkgConfig::LIBZIP Iconv::Iconv
          Threads::Threads yaml-cpp::yaml-cpp)

graft_library(graft_corpus
  SOURCES corpus/encoding.cpp corpus/files.cpp corpus/order.cpp corpus/samples.cpp corpus/texts.cpp
  PUBLIC graft_data
  PRIVATE graft_hub Threads::Threads)
target_compile_options(graft_corpus PRIVATE -ffp-contract=off) # The last bit decides ties in a blend.
