find_package(yaml-cpp REQUIRED GLOBAL)

graft_library(graft_option_tables
  SOURCES option.cpp option_file.cpp suggestion.cpp
  PUBLIC graft_base
  PRIVATE yaml-cpp::yaml-cpp)
