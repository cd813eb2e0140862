# Only httplib's header is used, because the package's target would also compile in TLS and compression.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
find_package(prometheus-cpp REQUIRED GLOBAL)
find_package(Threads REQUIRED)

file(READ page.html PAGE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@PAGE@)page\"\n" @ONLY)

# The server needs no LibTorch. It leaves the engine's symbols to the program that links it.
graft_library(graft_server
  SOURCES access.cpp adapter_paths.cpp generation.cpp metrics.cpp models.cpp server.cpp stop_strings.cpp text.cpp
          api/api_error.cpp api/body.cpp api/constraints.cpp api/prompt_length.cpp api/prompts.cpp api/query.cpp
          api/reply_format.cpp api/sampling_defaults.cpp api/tokenizer_routes.cpp
  SOURCES http/connection.cpp http/dispatcher.cpp http/http.cpp
  PUBLIC graft_data graft_grammar prometheus-cpp::core
  PRIVATE Threads::Threads)
target_include_directories(graft_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
