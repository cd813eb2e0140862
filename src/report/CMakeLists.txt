find_package(Crc32c REQUIRED GLOBAL)
find_package(yaml-cpp REQUIRED GLOBAL)

# A run's curves, as a page and for TensorBoard.
graft_library(graft_report
  SOURCES chart.cpp curves.cpp event_file.cpp history.cpp page.cpp
  PUBLIC graft_base
  PRIVATE Crc32c::crc32c yaml-cpp::yaml-cpp)
target_compile_options(graft_report PRIVATE $<$<CONFIG:Release>:-O1>)
