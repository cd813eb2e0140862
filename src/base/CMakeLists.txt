find_package(nlohmann_json REQUIRED GLOBAL)
find_package(fmt REQUIRED GLOBAL)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

graft_library(graft_base
  SOURCES arena.cpp checksum.cpp error.cpp events.cpp files.cpp home_paths.cpp json.cpp log.cpp process.cpp
          progress.cpp spelling.cpp system.cpp
  PUBLIC nlohmann_json::nlohmann_json $<IF:$<BOOL:${GRAFT_CORE_ONLY}>,fmt::fmt-header-only,fmt::fmt>)
target_include_directories(graft_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(graft_base PRIVATE $<$<CONFIG:Sanitized>:XXH_NO_INLINE_HINTS>) # -Og refuses to inline them.
