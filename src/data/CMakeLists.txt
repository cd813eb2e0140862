find_package(simdjson REQUIRED GLOBAL)
find_package(Parquet REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)

graft_library(graft_data
  SOURCES columns.cpp dataset.cpp dialects.cpp encode.cpp json_rows.cpp json_text.cpp parquet_rows.cpp record.cpp
          sources.cpp
  PUBLIC graft_base graft_tokenizer graft_chat
  PRIVATE graft_hub simdjson::simdjson Parquet::parquet_shared Threads::Threads)

graft_library(graft_corpus
  SOURCES corpus_encoding.cpp corpus_files.cpp corpus_order.cpp corpus_samples.cpp corpus_texts.cpp
  PUBLIC graft_data
  PRIVATE graft_hub Threads::Threads)
target_compile_options(graft_corpus PRIVATE -ffp-contract=off) # The last bit decides ties in a blend.
