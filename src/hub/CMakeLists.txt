find_package(Arrow REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED GLOBAL)
# These come with Arrow.
find_library(AWS_CORE aws-cpp-sdk-core REQUIRED)
find_library(AWS_CRT aws-crt-cpp REQUIRED)
find_library(AWS_STS aws-cpp-sdk-sts REQUIRED)

graft_library(graft_hub
  SOURCES address.cpp bucket.cpp cache.cpp cache_files.cpp copy.cpp hub.cpp listing.cpp partial_blob.cpp
          remote.cpp s3.cpp select_model.cpp selection.cpp session.cpp settings.cpp snapshot.cpp
  PUBLIC graft_base graft_net
  PRIVATE Arrow::arrow_shared OpenSSL::Crypto ${AWS_STS} ${AWS_CORE} ${AWS_CRT})
target_compile_definitions(graft_hub PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")
