find_package(simdjson REQUIRED GLOBAL)
find_package(Parquet REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)

graft_library(graft_data
  SOURCES columns.cpp dataset.cpp dialects.cpp encode.cpp json_rows.cpp json_text.cpp parquet_rows.cpp record.cpp
          sources.cpp
  PUBLIC graft_base graft_tokenizer graft_chat
  PRIVATE graft_hub simdjson::simdjson Parquet::parquet_shared Threads::Threads)
