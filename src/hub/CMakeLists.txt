find_package(CURL REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED GLOBAL)

graft_library(graft_hub
  SOURCES address.cpp cache.cpp http.cpp hub.cpp listing.cpp partial_blob.cpp remote.cpp select_data.cpp
          select_model.cpp settings.cpp snapshot.cpp splits.cpp
  PUBLIC graft_base
  PRIVATE CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(http.cpp PROPERTIES COMPILE_DEFINITIONS GRAFT_VERSION="${PROJECT_VERSION}")
